#include "backend/cuda/cuda.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "backend/cuda/device.h"
#include "backend/cuda/device_of.h"
#include "backend/cuda/graph.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/link.h"
#include "backend/cuda/weight.h"

namespace nybble {
namespace cuda {
namespace {

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : otherwise;
}

bool portable_by_environment() {
  const std::string kernels = variable("NYBBLE_CUDA_KERNELS", "best");
  require(kernels == "best" || kernels == "portable", "NYBBLE_CUDA_KERNELS is '", kernels,
          "': choose best or portable");
  return kernels == "portable";
}

CudaLaunches launches_by_environment() {
  const std::string launches = variable("NYBBLE_CUDA_LAUNCHES", "graphs");
  if (launches == "serial") {
    return CudaLaunches::serial;
  }
  if (launches == "early") {
    return CudaLaunches::early;
  }
  require(launches == "graphs", "NYBBLE_CUDA_LAUNCHES is '", launches,
          "': choose graphs, early or serial");
  return CudaLaunches::graphs;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const CudaOptions& options)
      : launches_(std::min(options.launches, launches_by_environment())),
        device_(options.index, options.portable || portable_by_environment(),
                launches_ >= CudaLaunches::early) {}

  std::string device() const override { return "cuda"; }
  std::string description() const override { return device_.description(); }
  bool supports(DType activations) const override { return activations == DType::bf16; }
  const Arena& arena() const override { return device_.arena(); }

  int64_t free_bytes() const override {
    device_.make_current();
    return device_.free_bytes();
  }

  void write(const void* host, const Tensor& to) override {
    gpu().write(host, to.data(), to.bytes());
  }

  void read(const Tensor& from, void* host) override {
    gpu().read(from.data(), host, from.bytes());
  }

  PendingRead start_read(const Tensor& from) override {
    return gpu().start_read(from.data(), from.bytes());
  }

  void synchronize() override { gpu().synchronize(); }
  void zero(const Tensor& tensor) override { gpu().zero(tensor); }

  Link& link() override {
    if (!link_) {
      link_ = make_link(gpu());
    }
    return *link_;
  }

  std::shared_ptr<const Weight> load_weight(std::span<const HostMatrix> matrices) override {
    return std::make_shared<DeviceWeight>(gpu(), matrices);
  }

  std::shared_ptr<const Weight> view_weight(const Tensor& stacked, int64_t matrices) override {
    return std::make_shared<DeviceWeight>(stacked, matrices);
  }

  std::shared_ptr<const Weight> select_matrices(std::shared_ptr<const Weight> stack,
                                                std::span<const int32_t> chosen) override {
    stack->check_choice(chosen);
    return std::make_shared<DeviceWeight>(gpu(), std::move(stack), chosen);
  }

  void matmul(const Tensor& x, const Weight& weight, const Product& product,
              const Tensor& y) override {
    cuda::matmul(gpu(), x, DeviceWeight::from(weight), product, y);
  }

  void project(const Projections& projections) override {
    if (!project_fused(gpu(), projections)) {
      Backend::project(projections);
    }
  }

  void matmul_weight_gradient(const Tensor& x, const Tensor& dy, const Product& product,
                              const Tensor& dw) override {
    cuda::matmul_weight_gradient(gpu(), x, dy, product, dw);
  }

  void embed(const Weight& table, const Tensor& ids, const Tensor& y) override {
    cuda::embed(gpu(), DeviceWeight::from(table), ids, y);
  }

  void embed_gradient(const Tensor& dy, const Tensor& ids, const Tensor& dtable) override {
    cuda::embed_gradient(gpu(), dy, ids, dtable);
  }

  void convert(const Tensor& x, const Tensor& y) override { cuda::convert(gpu(), x, y); }

  void copy_columns(const Tensor& x, int64_t x_begin, int64_t width, const Tensor& y,
                    int64_t y_begin) override {
    cuda::copy_columns(gpu(), x, x_begin, width, y, y_begin);
  }

  void gather_rows(const Tensor& x, const Tensor& indices, const Tensor& y) override {
    cuda::gather_rows(gpu(), x, indices, y);
  }

  void scatter_rows(const Tensor& x, const Tensor& indices, const Tensor& y) override {
    cuda::scatter_rows(gpu(), x, indices, y);
  }

  void copy_entries(const Tensor& x, const Tensor& pairs, const Tensor& y) override {
    cuda::copy_entries(gpu(), x, pairs, y);
  }

  void keep_rows(const Tensor& owners, const Tensor& rows, int32_t owner,
                 const Tensor& x) override {
    cuda::keep_rows(gpu(), owners, rows, owner, x);
  }

  void add(const Tensor& a, const Tensor& b, const Tensor& y) override {
    cuda::add(gpu(), a, b, y);
  }

  void add_bias(const Tensor& x, const Tensor& bias, const Tensor& y) override {
    cuda::add_bias(gpu(), x, bias, y);
  }

  void bias_gradient(const Tensor& dy, const Tensor& dbias) override {
    cuda::bias_gradient(gpu(), dy, dbias);
  }

  void rms_norm(const Tensor& x, const Tensor& gain, float epsilon, const Tensor& y) override {
    cuda::rms_norm(gpu(), x, gain, epsilon, y);
  }

  void rms_norm_gradient(const Tensor& x, const Tensor& gain, float epsilon, const Tensor& dy,
                         const Tensor& dx, const Tensor& dgain) override {
    cuda::rms_norm_gradient(gpu(), x, gain, epsilon, dy, dx, dgain);
  }

  void layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, float epsilon,
                  const Tensor& y) override {
    cuda::layer_norm(gpu(), x, gain, bias, epsilon, y);
  }

  void swiglu(const Tensor& gate, const Tensor& up, const Tensor& y) override {
    cuda::swiglu(gpu(), gate, up, y);
  }

  void swiglu_gradient(const Tensor& gate, const Tensor& up, const Tensor& dy, const Tensor& dgate,
                       const Tensor& dup) override {
    cuda::swiglu_gradient(gpu(), gate, up, dy, dgate, dup);
  }

  void rope_angles(const Tensor& positions, const Tensor& frequencies, float magnitude,
                   const Tensor& angles) override {
    cuda::rope_angles(gpu(), positions, frequencies, magnitude, angles);
  }

  void rope(const Tensor& x, const Tensor& angles, const Rotation& rotation,
            const Tensor& y) override {
    cuda::rope(gpu(), x, angles, rotation, y);
  }

  void select_keys(const Indexing& indexing, const Tensor& selection) override {
    cuda::select_keys(gpu(), indexing, selection);
  }

  void attend(const Attention& attention, const AttentionOutput& output) override {
    cuda::attend(gpu(), attention, output);
  }

  void attend_gradient(const Attention& attention, const AttentionOutput& output,
                       const Tensor& doutput, const AttentionGradients& gradients) override {
    cuda::attend_gradient(gpu(), attention, output, doutput, gradients);
  }

  void pack_keys(const Tensor& keys, const Tensor& rows, const Tensor& packed) override {
    cuda::pack_keys(gpu(), keys, rows, packed);
  }

  void unpack_keys(const Tensor& packed, const KeyLayout& layout, const Tensor& selection,
                   const Tensor& keys) override {
    cuda::unpack_keys(gpu(), packed, layout, selection, keys);
  }

  void route(const Tensor& logits, const Tensor& bias, const RouterRule& rule,
             const Routes& routes) override {
    cuda::route(gpu(), logits, bias, rule, routes);
  }

  void route_gradient(const Tensor& logits, const RouterRule& rule, const Tensor& experts,
                      const Tensor& dgates, const Tensor& dlogits) override {
    cuda::route_gradient(gpu(), logits, rule, experts, dgates, dlogits);
  }

  void sort_by_expert(const Tensor& experts, const ExpertOrder& order) override {
    cuda::sort_by_expert(gpu(), experts, order);
  }

  void combine(const Tensor& x, const Tensor& rows, const Tensor& gates, const Tensor& y) override {
    cuda::combine(gpu(), x, rows, gates, y);
  }

  void combine_gradient(const Tensor& x, const Tensor& rows, const Tensor& gates, const Tensor& dy,
                        const Tensor& dx, const Tensor& dgates) override {
    cuda::combine_gradient(gpu(), x, rows, gates, dy, dx, dgates);
  }

  void score_tokens(const ScoredLogits& input, const TokenScores& scores) override {
    cuda::score_tokens(gpu(), input, scores);
  }

  void score_tokens_gradient(const ScoredLogits& input, const TokenScores& scores,
                             const Tensor& dlogprobs, const Tensor& dentropies,
                             const Tensor& dlogits) override {
    cuda::score_tokens_gradient(gpu(), input, scores, dlogprobs, dentropies, dlogits);
  }

  void penalize(const Tensor& entries, const Tensor& penalties, const Tensor& logits) override {
    cuda::penalize(gpu(), entries, penalties, logits);
  }

  void adjust_logits(const Tensor& entries, const Tensor& addends, const Tensor& logits) override {
    cuda::adjust_logits(gpu(), entries, addends, logits);
  }

  void mask_logits(const Tensor& rows, const Tensor& masks, const Tensor& logits) override {
    cuda::mask_logits(gpu(), rows, masks, logits);
  }

  void sample(const Tensor& logits, const Sampling& sampling, const Tensor& tokens) override {
    cuda::sample(gpu(), logits, sampling, tokens);
  }

  void top_tokens(const Tensor& logits, const Tensor& tokens) override {
    cuda::top_tokens(gpu(), logits, tokens);
  }

  void pick_logprobs(const ScoredLogits& input, const Tensor& logprobs,
                     const Tensor& log_sum_exp) override {
    cuda::pick_logprobs(gpu(), input, logprobs, log_sum_exp);
  }

  void pick_logprobs_gradient(const ScoredLogits& input, const Tensor& log_sum_exp,
                              const Tensor& dlogprobs, const Tensor& dlogits) override {
    cuda::pick_logprobs_gradient(gpu(), input, log_sum_exp, dlogprobs, dlogits);
  }

  void divergence(const Divergence& input, const Tensor& divergences,
                  const Tensor& dlogits) override {
    cuda::divergence(gpu(), input, divergences, dlogits);
  }

  void round_activations(const Tensor& x, float scale, const Tensor& y,
                         const Tensor& counts) override {
    cuda::round_activations(gpu(), x, scale, y, counts);
  }

  void row_norms(const Tensor& x, const Tensor& norms, const Tensor& largest) override {
    cuda::row_norms(gpu(), x, norms, largest);
  }

  void sum_squares(const Tensor& x, const Tensor& sum) override {
    cuda::sum_squares(gpu(), x, sum);
  }

  void adamw(const AdamUpdate& update) override { cuda::adamw(gpu(), update); }

  void join_strips(const Strip& left, const Strip& right, const Tensor& rows,
                   const Tensor& y) override {
    cuda::join_strips(gpu(), left, right, rows, y);
  }

  void add_rms_norm(const Tensor& a, const Tensor& b, const Tensor& gain, float epsilon,
                    const Tensor& sum, const Tensor& y) override {
    cuda::add_rms_norm(gpu(), a, b, gain, epsilon, sum, y);
  }

  void route_and_sort(const Tensor& logits, const Tensor& bias, const RouterRule& rule,
                      const Routes& routes, const ExpertOrder& order) override {
    cuda::route_and_sort(gpu(), logits, bias, rule, routes, order);
  }

  void combine_and_add(const Tensor& x, const Tensor& rows, const Tensor& gates,
                       const Addends& addends, const Tensor& y) override {
    cuda::combine_and_add(gpu(), x, rows, gates, addends, y);
  }

  Pass repeatable(Pass pass) override {
    return launches_ == CudaLaunches::graphs ? graphed(device_, std::move(pass)) : pass;
  }

  /// Calls may come from any thread, and each thread has its own current GPU.
  Device& gpu() {
    device_.make_current();
    return device_;
  }

 private:
  CudaLaunches launches_;
  Device device_;
  std::unique_ptr<Link> link_;
};

std::optional<std::string> obstacle(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    return str("no NVIDIA driver for CUDA ", CUDART_VERSION / 1000, " was found");
  }
  if (status != cudaSuccess) {
    return cudaGetErrorString(status);
  }
  if (index < 0 || index >= count) {
    return str("there is no GPU ", index, ": CUDA sees ", count);
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the GPU");
  const int architecture = 10 * properties.major + properties.minor;
  if (architecture < 80) {
    return str(properties.name, " is sm_", architecture, ", and sm_80 or later is needed");
  }
  if (const cudaError_t selected = cudaSetDevice(index); selected != cudaSuccess) {
    cudaGetLastError();
    return str(properties.name, " cannot be opened: ", cudaGetErrorString(selected));
  }
  if (!has_kernels_for_current_device()) {
    return str("this build has no code for ", properties.name,
               ": rebuild with CUDAARCHS=", architecture);
  }
  return std::nullopt;
}

}  // namespace

Device& device_of(Backend& backend) {
  return dynamic_cast<CudaBackend&>(backend).gpu();
}

}  // namespace cuda

std::optional<std::string> cuda_obstacle() {
  return cuda::obstacle(0);
}

std::shared_ptr<Backend> make_cuda_backend(const CudaOptions& options) {
  if (const auto obstacle = cuda::obstacle(options.index)) {
    fail("cannot use cuda: ", *obstacle);
  }
  return std::make_shared<cuda::CudaBackend>(options);
}

}  // namespace nybble
