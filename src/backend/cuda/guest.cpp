#include "backend/guest.h"

#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "backend/cuda/device_of.h"
#include "backend/cuda/ordered_sum.h"

namespace nybble {
namespace cuda {
namespace {

bool has_happened(const Event& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status == cudaErrorNotReady) {
    return false;
  }
  check(status, "finish its work");
  return true;
}

/// Two events around some work.
struct Span {
  Event begin;
  Event end;
};

class Guest final : public GpuGuest {
 public:
  explicit Guest(Device& device) : device_(device) {
    make_current();
    int lowest = 0;
    int highest = 0;  // or a kernel that fills the GPU would hold the exchange back
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "rank streams");
    cudaStream_t side = nullptr;
    check(cudaStreamCreateWithPriority(&side, cudaStreamNonBlocking, highest), "create a stream");
    side_.reset(side);
    fork_ = make_event();
  }

  void make_current() const override { device_.make_current(); }

  std::string identity() const override {
    make_current();
    int index = 0;
    cudaDeviceProp properties{};
    check(cudaGetDevice(&index), "name the GPU");
    check(cudaGetDeviceProperties(&properties, index), "describe the GPU");
    return {properties.uuid.bytes, sizeof(properties.uuid.bytes)};
  }

  std::function<void()> queue(const Work& work, bool beside) override {
    make_current();
    cudaStream_t own = device_.stream();
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(own, &capture), "inspect a stream");
    if (capture != cudaStreamCaptureStatusNone) {
      work(own);
      return [] {};
    }

    cudaStream_t stream = beside ? side_.get() : own;
    if (beside) {
      check(cudaEventRecord(fork_.get(), own), "record an event");
      check(cudaStreamWaitEvent(stream, fork_.get()), "join two streams");
    }
    const std::shared_ptr<Span> span = spare_span();
    check(cudaEventRecord(span->begin.get(), stream), "record an event");
    work(stream);
    check(cudaEventRecord(span->end.get(), stream), "record an event");
    const std::scoped_lock lock(mutex_);
    queued_.push_back(span);
    if (!beside) {
      return [] {};
    }
    return [own, span] { check(cudaStreamWaitEvent(own, span->end.get()), "join two streams"); };
  }

  Tensor add_in_order(std::span<const Tensor> terms) override {
    if (terms.size() > kMostOrderedTerms) {
      return {};
    }
    make_current();
    Tensor sum = device_.arena().temporary(terms[0].dtype(), terms[0].shape());
    cuda::add_in_order(device_, terms, sum);
    return sum;
  }

  Progress progress() override {
    make_current();
    const std::scoped_lock lock(mutex_);
    while (!queued_.empty() && has_happened(queued_.front()->end)) {
      if (queued_.front().use_count() == 1) {
        spare_.push_back(std::move(queued_.front()));
      }
      queued_.pop_front();
      ++finished_;
    }
    return {finished_, !queued_.empty() && has_happened(queued_.front()->begin)};
  }

 private:
  std::shared_ptr<Span> spare_span() {
    const std::scoped_lock lock(mutex_);
    if (spare_.empty()) {
      return std::make_shared<Span>(Span{make_event(), make_event()});
    }
    std::shared_ptr<Span> span = std::move(spare_.back());
    spare_.pop_back();
    return span;
  }

  Device& device_;
  Owned<cudaStream_t, cudaStreamDestroy> side_;
  Event fork_;

  std::mutex mutex_;
  std::deque<std::shared_ptr<Span>> queued_;
  std::vector<std::shared_ptr<Span>> spare_;
  int64_t finished_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<GpuGuest> make_gpu_guest(Backend& backend) {
  return std::make_unique<cuda::Guest>(cuda::device_of(backend));
}

int gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

}  // namespace nybble
