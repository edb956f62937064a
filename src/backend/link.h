#pragma once

// Moving tensors and weights between the host and a device, while the device works.

#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace nybble {

/// Copies that are under way. It keeps their tensors alive, and waits for them when it ends.
class Transfer {
 public:
  Transfer() = default;
  explicit Transfer(std::function<void()> finish) : finish_(std::move(finish)) {}
  Transfer(Transfer&& other) noexcept : finish_(std::exchange(other.finish_, nullptr)) {}
  Transfer& operator=(Transfer&& other) noexcept;
  ~Transfer() { abandon(); }

  /// Puts the back end's later calls after the copies. The host itself waits only for files.
  void wait();

 private:
  void abandon() noexcept;

  std::function<void()> finish_;
};

/// One back end's way to host memory. A transfer comes after all of the back end's earlier calls,
/// and runs beside its later ones until it is waited for.
class Link {
 public:
  Link();
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link();

  /// Whether the device's memory is the host's, so that moving things there makes no room.
  virtual bool shares_memory() const = 0;
  /// Pinned memory. Any call of the back end takes its tensors, at the speed of the link.
  virtual const Arena& host_arena() const = 0;

  // Tensors.

  struct Copy {
    Tensor from;
    Tensor to;
  };

  /// From the host arena to the device.
  virtual Transfer fetch(std::vector<Copy> copies) = 0;
  /// The other way.
  virtual Transfer stow(std::vector<Copy> copies) = 0;

  // Weights. Their bytes lie in i32 tensors, with a row for each matrix.

  /// What one matrix takes on the device: a multiple of 16.
  virtual int64_t matrix_bytes(Encoding encoding, Shape shape) const = 0;

  /// A weight with a matrix for each encoding, which `bring` puts into rows of `room`. Those are
  /// as long as its largest matrix, and other weights may use them in between. A product needs only
  /// the matrices that it has rows for, and gives the bits of a loaded weight.
  virtual std::shared_ptr<Weight> lodge(std::span<const Encoding> encodings, Shape shape,
                                        const Tensor& room) = 0;

  /// A matrix in the host arena, laid out as the device keeps it.
  struct Image {
    Tensor row;
    float global_scale = 1;
  };

  /// Fills `row` with one of a lodged weight's matrices.
  virtual Image make_image(const Weight& lodged, const HostMatrix& matrix, const Tensor& row) = 0;

  struct Move {
    int32_t matrix = 0;
    int32_t place = 0;  ///< its row of the room
    Image image;
    std::function<HostMatrix()> read;  ///< if there is no image; other threads call it
  };

  /// The weight must outlive the transfer.
  virtual Transfer bring(Weight& lodged, std::vector<Move> moves) = 0;

 protected:
  /// Several keep a disk's queue full, and share the copying.
  static constexpr size_t kReaders = 4;

  using Place = std::function<void(size_t reader, const Move& move, const HostMatrix& matrix)>;

  /// The readers' threads read and place each move that has no image. The result waits for them.
  Transfer start_readers(std::span<const Move> moves, const Place& place);

 private:
  class Readers;
  std::unique_ptr<Readers> readers_;
};

}  // namespace nybble
