#include "backend/cuda/graph.h"

#include <memory>
#include <utility>
#include <vector>

namespace nybble::cuda {
namespace {

/// A capture costs several runs' host time, which a pass that seldom repeats does not win back.
constexpr int kPlainRuns = 3;

/// An arena that borrows temporaries from `lender`, and returns none for as long as it or any of
/// its tensors lasts. So a graph's addresses stay its own.
Arena borrowing_from(const Arena& lender) {
  const auto allocate = [lender, blocks = std::make_shared<std::vector<Tensor>>()](size_t bytes) {
    const Shape shape{1, ceil_div(static_cast<int64_t>(bytes), size_of(DType::i32))};
    return blocks->emplace_back(lender.temporary(DType::i32, shape)).data();
  };
  return Arena({.device = "cuda", .allocate = allocate, .release = [](void*) {}});
}

/// While it lasts, the device's kernels go into a graph and do not run.
class Capture {
 public:
  Capture(Device& device, const Arena& arena) : device_(device) {
    // Relaxed, because the arena may allocate or free memory meanwhile.
    check(cudaStreamBeginCapture(device.stream(), cudaStreamCaptureModeRelaxed), "begin a graph");
    device.set_capture_arena(&arena);
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  ~Capture() {
    device_.set_capture_arena(nullptr);
    if (!ended_) {
      end();
      cudaGetLastError();  // whatever cut the capture short has been reported
    }
  }

  Owned<cudaGraphExec_t, cudaGraphExecDestroy> finish() {
    check(end(), "capture a graph");
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph_.get()), "prepare a graph");
    return Owned<cudaGraphExec_t, cudaGraphExecDestroy>(executable);
  }

 private:
  cudaError_t end() {
    ended_ = true;
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(device_.stream(), &graph);
    graph_.reset(graph);
    return status;
  }

  Device& device_;
  bool ended_ = false;
  Owned<cudaGraph_t, cudaGraphDestroy> graph_;
};

class GraphedPass {
 public:
  GraphedPass(Device& device, Backend::Pass pass)
      : device_(device), pass_(std::move(pass)), arena_(borrowing_from(device.arena())) {}

  Tensor run() {
    if (graph_) {
      device_.make_current();
      check(cudaGraphLaunch(graph_.get(), device_.stream()), "start a graph");
      return result_;
    }
    Tensor result = pass_();
    if (++plain_runs_ >= kPlainRuns) {
      capture();  // while the GPU is busy with that run
    }
    return result;
  }

 private:
  void capture() {
    device_.make_current();
    Capture capture(device_, arena_);
    result_ = pass_();
    graph_ = capture.finish();
    check(cudaGraphUpload(graph_.get(), device_.stream()), "upload a graph");
  }

  Device& device_;
  Backend::Pass pass_;
  int plain_runs_ = 0;
  Arena arena_;
  Tensor result_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

}  // namespace

Backend::Pass graphed(Device& device, Backend::Pass pass) {
  return [state = std::make_shared<GraphedPass>(device, std::move(pass))] { return state->run(); };
}

}  // namespace nybble::cuda
