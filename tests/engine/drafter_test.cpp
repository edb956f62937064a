#include "engine/drafter.h"

#include <gmock/gmock.h>

#include <numeric>

#include "tiny_model.h"

namespace nybble::tiny {
namespace {

constexpr int kSteps = 5;
constexpr int kPageSize = 4;
constexpr int kPagesEach = 16;

std::vector<int32_t> counting(int64_t count, int32_t first = 0) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

/// An NVFP4 trunk, and a prediction layer that stays in BF16.
class DrafterTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (const auto obstacle = gpu_obstacle(); obstacle && GetParam().device.device == "cuda") {
      GTEST_SKIP() << *obstacle;
    }
  }

  void load(const std::string& name, const std::string& more_settings) {
    write_model(folder_ / name, str(GetParam().settings, more_settings).c_str(), true);
    quantize_checkpoint(folder_ / name, folder_ / (name + "-nvfp4"), {.also = {"o_proj"}});
    model_ = std::make_unique<Model>(folder_ / (name + "-nvfp4"), ModelOptions{GetParam().device});
  }

  Backend& backend() { return model_->backend(); }

  Batch whole(std::span<const Token> tokens) {
    return pack_batch(backend(), std::array{Segment{tokens}}, counting(std::ssize(tokens)),
                      nullptr);
  }

  /// `tensor` with the last row of `source` after its own.
  Tensor extended(const Tensor& tensor, const Tensor& source) {
    const Tensor longer = backend().empty(tensor.dtype(), {tensor.rows() + 1, tensor.cols()});
    backend().convert(tensor, longer.row_range(0, tensor.rows()));
    backend().convert(source.row_range(source.rows() - 1, 1), longer.row_range(tensor.rows(), 1));
    return longer;
  }

  /// The greedy chain with no cache: each step runs all rows again, and one more.
  std::vector<Token> plain_chain(const std::vector<Token>& tokens, bool shares) {
    const Context ctx = model_->context();
    const PredictionLayer layer(*model_);
    Tensor states =
        model_->forward(ctx, whole(std::span(tokens).first(tokens.size() - 1)), nullptr).value;
    std::vector<Token> next(tokens.begin() + 1, tokens.end());
    Tensor selection;
    for (int step = 0; step < kSteps; ++step) {
      const Batch batch = whole(next);
      selection = shares && step > 0 ? extended(selection, selection) : Tensor();
      const Var output = layer.forward(ctx, batch, {states}, batch.layout.positions, selection);
      const Var last{output.value.row_range(output.rows() - 1, 1)};
      const auto logits = backend().download<float>(model_->logits(ctx, last, nullptr).value);
      next.push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
      states = extended(states, last.value);
    }
    return {next.end() - kSteps, next.end()};
  }

  /// The chains of all sequences at once, with one rejected row after each one's last.
  std::vector<std::vector<Token>> drafted_chains(std::vector<std::vector<Token>> sequences) {
    const Context ctx = model_->context();
    const Drafter drafter(*model_);
    const int count = static_cast<int>(sequences.size());
    const KvCache cache(backend(), ctx.activations, drafter.cache_widths(),
                        {int64_t{count} * kPagesEach, kPageSize});
    const std::vector<int32_t> pages = counting(cache.size().pages);

    std::vector<Segment> trunk;
    std::vector<Segment> next;
    std::vector<int32_t> outputs;
    int32_t rows = 0;
    for (std::vector<Token>& tokens : sequences) {
      tokens.push_back(7);
      trunk.push_back({std::span(tokens).first(tokens.size() - 1)});
      next.push_back({std::span(tokens).subspan(1), 0,
                      std::span(pages).subspan(next.size() * kPagesEach, kPagesEach)});
      rows += static_cast<int32_t>(tokens.size()) - 1;
      outputs.push_back(rows - 2);
    }
    const Var hidden =
        model_->forward(ctx, pack_batch(backend(), trunk, counting(rows), nullptr), nullptr);
    std::vector<Batch> later;
    for (int step = 1; step < kSteps; ++step) {
      std::vector<Segment> segments;
      segments.reserve(next.size());
      for (const Segment& own : next) {
        segments.push_back({own.tokens.first(1), std::ssize(own.tokens) - 2 + step, own.pages});
      }
      later.push_back(pack_batch(backend(), segments, counting(count), &cache));
    }

    const auto drafts = backend().download<Token>(
        drafter.propose(ctx, pack_batch(backend(), next, outputs, &cache), hidden.value, later));
    std::vector<std::vector<Token>> chains(count);
    for (size_t index = 0; index < drafts.size(); ++index) {
      chains[index % count].push_back(drafts[index]);
    }
    return chains;
  }

  static std::vector<std::vector<Token>> sequences_of(std::initializer_list<int> lengths) {
    Random random(4);
    std::vector<std::vector<Token>> sequences;
    for (const int length : lengths) {
      sequences.push_back(random_tokens(random, length));
    }
    return sequences;
  }

  Folder folder_;
  std::unique_ptr<Model> model_;
};

TEST_P(DrafterTest, AChainEqualsTheLayerWithoutACache) {
  load("model", "");
  const auto sequences = sequences_of({2, 7, 9, 30, 41});
  const auto chains = drafted_chains(sequences);
  for (size_t index = 0; index < sequences.size(); ++index) {
    EXPECT_EQ(chains[index], plain_chain(sequences[index], false)) << index;
  }
}

TEST_P(DrafterTest, ASharedSelectionServesTheWholeChain) {
  load("model", R"(, "index_share_for_mtp_iteration": true)");
  if (!model_->config().indexer) {
    GTEST_SKIP() << "this family has no indexer";
  }
  const auto sequences = sequences_of({10, 13, 30, 41, 4});
  const auto chains = drafted_chains(sequences);
  int changed = 0;
  for (size_t index = 0; index < 4; ++index) {
    EXPECT_EQ(chains[index], plain_chain(sequences[index], true)) << index;
    changed += chains[index] != plain_chain(sequences[index], false) ? 1 : 0;
  }
  EXPECT_GT(changed, 0);
  // Alone, the short one has no selection.
  EXPECT_EQ(chains.back(), drafted_chains({sequences.back()}).front());
}

TEST_P(DrafterTest, TheLayerIsLoadedOnlyWhenAskedFor) {
  load("model", "");
  write_model(folder_ / "bare", GetParam().settings);
  const Model bare(folder_ / "bare", {GetParam().device});
  const Model whole(folder_ / "model", {GetParam().device});
  EXPECT_EQ(whole.weight_bytes(), bare.weight_bytes());
  EXPECT_EQ(Drafter(*model_).weight_bytes(), Drafter(whole).weight_bytes());
  EXPECT_THAT([&] { Drafter{bare}; },
              testing::ThrowsMessage<Error>(testing::HasSubstr("has no prediction (MTP) layer")));
}

INSTANTIATE_TEST_SUITE_P(Models, DrafterTest, testing::ValuesIn(all_cases()), case_name);

}  // namespace
}  // namespace nybble::tiny
