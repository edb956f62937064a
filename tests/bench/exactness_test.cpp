// The promise of exactness on four layers of GLM-5.2, the last of which shares an indexer: at full
// width on a GPU, where kernels change strategy with the batch, and in miniature on the CPU.

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "bench/slice.h"
#include "engine/engine.h"
#include "train/sft.h"

namespace nybble::bench {
namespace {

constexpr int64_t kReply = 12;
constexpr int64_t kGpuBytes = 60'000'000'000;

struct Setting {
  std::string name;
  std::string device;
  std::vector<std::string> also;
  int64_t rank = 0;     ///< of an adapter on every linear layer
  bool adapted = true;  ///< whether the sampler uses it
};

std::ostream& operator<<(std::ostream& out, const Setting& setting) {
  return out << setting.name;
}

class FullWidthTest : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    const bool on_gpu = GetParam().device == "cuda";
    if (const auto obstacle = gpu_obstacle(); obstacle && on_gpu) {
      GTEST_SKIP() << *obstacle;
    }
    const auto backend = open_backend({GetParam().device});
    if (on_gpu && backend->free_bytes() < kGpuBytes) {
      GTEST_SKIP() << "this needs 60 GB of free GPU memory";
    }
    data_ = std::make_unique<RandomData>(*backend, 0);
    const Slice slice({.layers = 4, .dense_layers = 1}, GetParam().also, !on_gpu);
    model_ = random_model(slice, backend, DType::bf16, *data_, 0);
  }

  Adapter new_adapter() const { return random_adapter(*model_, *data_, {.rank = GetParam().rank}); }

  /// The first prompt is well past index_topk, the second's reply crosses it, and the rest are
  /// short.
  std::vector<Request> requests(int64_t count) const {
    const int64_t top_k = model_->config().indexer->top_k;
    std::vector<Request> made;
    for (int64_t index = 0; index < count; ++index) {
      const int64_t length = index == 0   ? top_k * 3 / 2 + 1
                             : index == 1 ? top_k - 5
                                          : index % 23 + 1;
      made.push_back({.prompt = random_tokens(model_->config(), index, length),
                      .max_tokens = kReply,
                      .sampling = {.seed = static_cast<uint64_t>(index)}});
    }
    return made;
  }

  Model& model() { return *model_; }

 private:
  std::unique_ptr<RandomData> data_;
  std::unique_ptr<Model> model_;
};

/// The expected completions may be more.
void expect_same(const std::vector<Completion>& found, const std::vector<Completion>& expected,
                 const std::string& how) {
  for (size_t index = 0; index < found.size(); ++index) {
    ASSERT_EQ(found[index].tokens, expected[index].tokens) << how << ", request " << index;
    ASSERT_EQ(found[index].logprobs, expected[index].logprobs) << how << ", request " << index;
  }
}

/// Each reply's log-probabilities from the training forward pass, which scores the prompts too.
std::vector<Completion> as_trained(Trainer& trainer, std::span<const Request> requests,
                                   std::vector<Completion> completions) {
  std::vector<Example> examples;
  for (size_t index = 0; index < requests.size(); ++index) {
    std::vector<Token> tokens = requests[index].prompt;
    tokens.insert(tokens.end(), completions[index].tokens.begin(), completions[index].tokens.end());
    examples.push_back(Example::from(tokens, 1));
    completions[index].logprobs.clear();
  }
  trainer.compute_gradients(examples, 1, [&](size_t index, TargetScores scores, TargetGradients) {
    const auto reply = scores.logprobs.last(kReply);
    completions[index].logprobs.assign(reply.begin(), reply.end());
  });
  return completions;
}

TEST_P(FullWidthTest, EveryPathGivesTheSameLogProbabilities) {
  const bool adapted = GetParam().adapted;
  Adapter trained = new_adapter();
  const Adapter* adapter = adapted ? &trained : nullptr;
  const std::vector<Request> all = requests(200);
  const auto first = [&](size_t count) { return std::span(all).first(count); };

  Engine engine(model(), {.batch_tokens = 16384});
  const std::vector<Completion> expected = engine.generate(all, adapter);
  for (const Completion& completion : expected) {
    ASSERT_EQ(std::ssize(completion.logprobs), kReply);
    ASSERT_TRUE(std::ranges::all_of(completion.logprobs, [](float x) { return x < 0 && x > -40; }));
  }
  expect_same(engine.generate(first(5), adapter), expected, "from cached prefixes");
  expect_same(Engine(model(), {.max_running = 1}).generate(first(3), adapter), expected, "alone");
  for (const auto& [batch, chunk] :
       {std::pair(2, 100), {9, 333}, {16, 1024}, {33, 4096}, {70, 700}}) {
    expect_same(Engine(model(), {.batch_tokens = chunk}).generate(first(batch), adapter), expected,
                str(batch, " at once, in chunks of ", chunk));
  }

  if (!adapted) {
    // With B at zero, as when training starts, the trainer must give the bare model's bits.
    for (const Parameter& parameter : trained.parameters().all()) {
      if (parameter.names.front().ends_with("lora_B.weight")) {
        model().backend().zero(parameter.value);
      }
    }
  }
  for (const auto& [count, batch_tokens] : {std::pair(200, 16384), {4, 1}}) {
    Trainer trainer(model(), &trained, {.batch_tokens = batch_tokens});
    expect_same(as_trained(trainer, first(count), expected), expected,
                str("training on ", batch_tokens, " tokens at a time"));
  }
}

TEST_P(FullWidthTest, TrainingRepeatsBitForBit) {
  std::vector<Example> examples;
  for (const Request& request : requests(6)) {
    examples.push_back(Example::from(request.prompt, 1));
  }
  // The losses and norms of two steps, and then a sample of every parameter and its sum of squares.
  const auto train = [&] {
    Backend& backend = model().backend();
    Adapter adapter = new_adapter();
    Trainer trainer(model(), &adapter);
    std::vector<double> trace;
    for (int step = 0; step < 2; ++step) {
      const SftMetrics metrics = sft_step(trainer, examples, 1e-4F);
      trace.insert(trace.end(), {metrics.loss, metrics.gradient_norm});
    }
    for (const Parameter& parameter : adapter.parameters().all()) {
      const Tensor sum = backend.empty(DType::f32, {1, 1});
      backend.sum_squares(parameter.master, sum);
      trace.push_back(backend.download<float>(sum).front());
      const auto sample = backend.download<float>(parameter.part(parameter.master, 0));
      trace.insert(trace.end(), sample.begin(), sample.end());
    }
    return trace;
  };
  const std::vector<double> first = train();
  EXPECT_LT(first[2], first[0]) << "the loss did not fall";
  EXPECT_TRUE(train() == first);
}

std::vector<Setting> settings() {
  return {{"cpu_bare", "cpu", {}, 8, false},
          {"cpu_adapted", "cpu", {"o_proj"}, 16},
          {"cuda_bare", "cuda", {}, 8, false},
          {"cuda_adapted", "cuda", {"o_proj", "q_b_proj"}, 16},
          {"cuda_rank_64", "cuda", {}, 64},
          // Factors too thin for Hopper's kernel, NVFP4 by head, and two encodings on one input.
          {"cuda_rank_4", "cuda", {"kv_b_proj", "q_a_proj"}, 4}};
}

INSTANTIATE_TEST_SUITE_P(Settings, FullWidthTest, testing::ValuesIn(settings()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace nybble::bench
