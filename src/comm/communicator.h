#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "core/tensor.h"

namespace nybble {

class Backend;
class Transport;
struct Exchange;

/// What one rank has exchanged with the others, in all of its groups.
struct Traffic {
  int64_t exchanges = 0;
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
};

/// A group of ranks, as one of them sees it. Copies are the same group.
///
/// Every member makes the same calls in the same order, and so do two ranks that share several
/// groups. Tensors are the back end's, may have no rows, and are ordered with its other calls.
/// Calls on tensors neither read nor write from the host, so a repeatable pass may hold them.
/// In a group of one they return their argument, and queue nothing.
class Communicator {
 public:
  /// A number of rows for each member, in rank order.
  using Counts = std::span<const int64_t>;
  /// Finishes an exchange and gives its result. Call it once.
  using Pending = std::function<Tensor()>;

  /// A rank that is alone.
  Communicator() = default;
  /// All ranks of `transport`, which moves the tensors of `backend`.
  Communicator(std::shared_ptr<Transport> transport, std::shared_ptr<Backend> backend);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }

  /// Some of this group's ranks, this one among them, numbered in the order given. It exchanges
  /// nothing, and the ranks that are left out need not know.
  Communicator split(std::span<const int> members) const;

  /// These two are null for a rank that is alone.
  std::shared_ptr<Backend> backend() const;
  std::shared_ptr<Transport> transport() const;
  std::string description() const;
  Traffic traffic() const;

  // Tensors.

  /// Every member's rows, in rank order. All have x's shape.
  Tensor all_gather(const Tensor& x) const;
  /// The same where member r has rows[r].
  Tensor all_gather(const Tensor& x, Counts rows) const;

  /// x is a run of sent[r] rows for each member r; the result, a run of received[r] from each.
  Tensor all_to_all(const Tensor& x, Counts sent, Counts received) const;
  /// The same, beside whatever is queued until the result is asked for. That may not change x.
  Pending start_all_to_all(const Tensor& x, Counts sent, Counts received) const;

  /// The sum of every member's x, bf16 or f32: added in f32 in rank order, and rounded once. So an
  /// element's bits depend on neither its place nor the tensor's size, and are the same everywhere.
  Tensor sum(const Tensor& x) const;
  /// This member's run of that sum, where member r's has rows[r] rows.
  Tensor sum_scatter(const Tensor& x, Counts rows) const;

  /// Overwrites every other member's x with that of `root`.
  void broadcast(const Tensor& x, int root) const;
  /// It may wait for the `receive`.
  void send(const Tensor& x, int to) const;
  Tensor receive(DType dtype, Shape shape, int from) const;

  // Host memory. These wait for the device, and sizes may differ among the members.

  /// The bytes of `root`.
  std::string broadcast_bytes(const std::string& bytes, int root) const;
  /// Every member's bytes.
  std::vector<std::string> all_gather_bytes(const std::string& bytes) const;
  /// Every member's bytes at `root`, and nothing elsewhere.
  std::vector<std::string> gather_bytes(const std::string& bytes, int root) const;

  /// Every member's values, one after the other.
  template <typename T>
  std::vector<T> all_gather_values(const std::vector<T>& values) const {
    static_assert(std::is_trivially_copyable_v<T>);
    std::string joined;
    const std::string own(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
    for (const std::string& bytes : all_gather_bytes(own)) {
      joined += bytes;
    }
    std::vector<T> all(joined.size() / sizeof(T));
    joined.copy(reinterpret_cast<char*>(all.data()), joined.size());
    return all;
  }

  /// Returns once every member has called it.
  void barrier() const;

 private:
  struct Shared;

  /// Takes this group's ranks, and messages that may be empty or to this rank itself.
  std::function<void()> start(Exchange exchange) const;
  Pending start_all_to_all(const Tensor& x, Counts sent, Counts received, bool overlapped) const;
  std::vector<Tensor> runs_of(const Tensor& x, Counts rows) const;
  /// Sends parts[r] to each member r, and sums what all sent to this one.
  Tensor sum_parts(std::span<const Tensor> parts) const;
  std::vector<int64_t> all_gather_size(int64_t size) const;
  /// With no `root`, at every member.
  std::vector<std::string> gather_bytes_at(const std::string& bytes, std::optional<int> root) const;

  std::shared_ptr<Shared> shared_;
  std::vector<int> members_ = {0};  ///< their ranks in the transport
  int rank_ = 0;
};

}  // namespace nybble
