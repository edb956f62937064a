#include "comm/silent.h"

#include <algorithm>
#include <utility>

#include "backend/backend.h"
#include "backend/guest.h"
#include "comm/transport.h"

namespace nybble {
namespace {

class SilentTransport final : public Transport {
 public:
  SilentTransport(int rank, int size, std::shared_ptr<Backend> backend)
      : Transport(rank, size),
        backend_(std::move(backend)),
        guest_(backend_->device() == "cuda" ? make_gpu_guest(*backend_) : nullptr) {}

  std::string description() const override { return "no transport"; }

  Finish start(const Exchange& exchange) override {
    for (const Message& expected : exchange.receives) {
      const auto sent = std::ranges::find(exchange.sends, expected.peer, &Message::peer);
      if (sent == exchange.sends.end()) {
        backend_->zero(expected.tensor);
      } else {
        repeat(elements(sent->tensor), elements(expected.tensor));
      }
    }
    return [] {};
  }

  Tensor add_in_order(std::span<const Tensor> terms) override {
    return guest_ ? guest_->add_in_order(terms) : Tensor();
  }

 private:
  static Tensor elements(const Tensor& x) {
    return (x.dtype() == DType::i32 ? x.with_dtype(DType::f32) : x).with_cols(1);
  }

  void repeat(const Tensor& from, const Tensor& to) {
    for (int64_t done = 0; done < to.rows(); done += from.rows()) {
      const int64_t count = std::min(from.rows(), to.rows() - done);
      backend_->convert(from.row_range(0, count), to.row_range(done, count));
    }
  }

  std::shared_ptr<Backend> backend_;
  std::unique_ptr<GpuGuest> guest_;  ///< so that sums take the time that they do with NCCL
};

}  // namespace

Communicator silent_communicator(int rank, int size, const std::shared_ptr<Backend>& backend) {
  require(rank >= 0 && rank < size, "there is no rank ", rank, " among ", size);
  return {std::make_shared<SilentTransport>(rank, size, backend), backend};
}

}  // namespace nybble
