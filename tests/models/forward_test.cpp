// The ways of running the one forward pass: with mixed adapters, an FP8 cache, or layer by layer.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "format/scratch.h"
#include "nn/observer.h"
#include "tiny_model.h"

namespace nybble {
namespace {

constexpr int kLength = 24;
constexpr int kPageSize = 4;

/// Sequences of kLength tokens, and a cache with pages for them all.
class Sequences {
 public:
  Sequences(const Model& model, int count, KvFormat format = KvFormat::activations)
      : model_(model),
        pages_(count * kLength / kPageSize),
        cache_(model.backend(), model.context().activations, model.cache_widths(),
               {std::ssize(pages_), kPageSize}, format) {
    Random random(5);
    tokens_ = tiny::random_tokens(random, count * kLength);
    std::iota(pages_.rbegin(), pages_.rend(), 0);
  }

  Segment segment(size_t sequence, int begin = 0, int end = kLength, int32_t owner = -1) const {
    return {std::span(tokens_).subspan(sequence * kLength + begin, end - begin), begin,
            std::span(pages_).subspan(sequence * kLength / kPageSize), owner};
  }

  /// Its outputs are each segment's last token.
  Batch pack(const std::vector<Segment>& segments) const {
    std::vector<int32_t> outputs;
    int32_t rows = 0;
    for (const Segment& segment : segments) {
      rows += static_cast<int32_t>(segment.tokens.size());
      outputs.push_back(rows - 1);
    }
    return pack_batch(model_.backend(), segments, outputs, &cache_);
  }

  std::vector<float> logits(const Batch& batch, const Adapters& adapters = {}) const {
    const Context ctx = model_.context();
    const Var hidden = model_.forward(ctx, batch, adapters);
    const Var logits = model_.logits(ctx, hidden, adapters.of_rows(*ctx.backend, batch.outputs));
    return ctx.backend->download<float>(logits.value);
  }

 private:
  const Model& model_;
  std::vector<int32_t> pages_;
  KvCache cache_;
  std::vector<Token> tokens_;
};

using ForwardTest = tiny::ModelTest;

TEST_P(ForwardTest, RowsOfAMixedBatchHaveTheValuesOfTheirAdapterAlone) {
  const std::vector<std::string> all{"all-linear", "lm_head", "gate"};
  std::vector<Adapter> adapters;
  for (const int rank : {4, 16, 8, 3, 16}) {
    adapters.push_back(tiny::random_adapter(model(), adapters.size(), {rank, 8, all}));
  }
  adapters.push_back(tiny::random_adapter(model(), 9, {16, 8, {"down_proj"}}));
  adapters.push_back(tiny::random_adapter(model(), 10, {8, 8, {"attention"}}));
  std::vector<const Adapter*> listed;
  listed.reserve(adapters.size());
  for (const Adapter& adapter : adapters) {
    listed.push_back(&adapter);
  }

  const std::vector<int32_t> owners{1, -1, 0, 6, 2, 1, 5, 4, 3};
  const Sequences sequences(model(), static_cast<int>(owners.size()));
  for (const auto& [begin, end] : {std::pair(0, kLength - 1), {kLength - 1, kLength}}) {
    std::vector<Segment> segments;
    std::vector<float> expected;
    for (const int32_t owner : owners) {
      segments.push_back(sequences.segment(segments.size(), begin, end, owner));
      const std::vector<float> alone =
          sequences.logits(sequences.pack({segments.back()}), owner < 0 ? nullptr : listed[owner]);
      expected.insert(expected.end(), alone.begin(), alone.end());
    }
    const Batch batch = sequences.pack(segments);
    EXPECT_EQ(sequences.logits(batch, {listed, batch.owners}), expected);
    EXPECT_NE(sequences.logits(batch), expected);
    sequences.logits(batch, {listed, batch.owners});  // leaves the right keys for the next part
  }
}

TEST_P(ForwardTest, AnFp8CacheIsSmallerCloseAndIndependentOfChunking) {
  const Sequences plain(model(), 2);
  const Sequences whole(model(), 2, KvFormat::fp8);
  const Sequences stepped(model(), 2, KvFormat::fp8);
  std::vector<float> last;
  for (int position = 0; position < kLength; ++position) {
    last = stepped.logits(stepped.pack(
        {stepped.segment(0, position, position + 1), stepped.segment(1, position, position + 1)}));
  }
  EXPECT_EQ(last, whole.logits(whole.pack({whole.segment(0), whole.segment(1)})));

  // One key, so that no choice of keys can change: E4M3 errs by at most a sixteenth.
  const std::vector<float> exact = plain.logits(plain.pack({plain.segment(0, 0, 1)}));
  const std::vector<float> rounded = whole.logits(whole.pack({whole.segment(0, 0, 1)}));
  double error = 0;
  double size = 0;
  for (size_t token = 0; token < exact.size(); ++token) {
    error = std::hypot(error, rounded[token] - exact[token]);
    size = std::hypot(size, exact[token]);
  }
  EXPECT_GT(error, 0);
  EXPECT_LT(error, size / 16);

  const CacheWidths glm(78, {576});
  EXPECT_LT(KvCache::bytes_per_token(DType::bf16, glm, KvFormat::fp8),
            0.53 * KvCache::bytes_per_token(DType::bf16, glm));
}

TEST_P(ForwardTest, LayerByLayerUnderAnObserverGivesTheSameBits) {
  struct Counter : Observer {
    void input(const Context& /*ctx*/, size_t /*block*/, std::string_view module,
               const Tensor& /*x*/, const Grouping& /*grouping*/) override {
      outputs += module == "self_attn.o_proj" ? 1 : 0;
    }
    void experts(const Context& /*ctx*/, size_t /*block*/, const Routing& routing,
                 const Tensor& rows) override {
      mixtures += rows.rows() == routing.experts.size() ? 1 : 0;
    }

    int64_t outputs = 0;
    int64_t mixtures = 0;
  };

  const Sequences sequences(model(), 2);
  const Batch batch = sequences.pack({sequences.segment(0), sequences.segment(1)});
  Counter counter;
  Context ctx = model().context();
  ctx.observer = &counter;
  Var hidden = model().embed(ctx, batch);
  Tensor selection;
  for (int64_t index = 0; index < model().config().layers; ++index) {
    hidden = model().layer(ctx, batch, index, hidden, selection);
  }
  const Var logits = model().logits(ctx, model().final_norm(ctx, hidden), nullptr);
  EXPECT_EQ(ctx.backend->download<float>(logits.value), sequences.logits(batch));
  EXPECT_EQ(counter.outputs, model().config().layers);
  EXPECT_EQ(counter.mixtures, model().config().layers - 1);
}

TEST(SharedIndexer, CopiesInTheLayersThatShareOneChangeNothing) {
  const scratch::Folder folder;
  const auto logits = [&] {
    const Model model(folder, {{"cpu"}});
    const Sequences sequences(model, 1);
    return sequences.logits(sequences.pack({sequences.segment(0)}));
  };
  const auto with_pattern = [](std::string text, const char* from, const char* to) {
    return text.replace(text.find(from), 3, to);
  };
  tiny::write_model(folder, with_pattern(tiny::kGlm, "FSF", "FFF").c_str());
  const std::vector<float> each_its_own = logits();

  const auto config = folder / "config.json";
  scratch::put(config, with_pattern(scratch::contents(config), "FFF", "FSS"));
  const std::vector<float> with_copies = logits();
  EXPECT_NE(with_copies, each_its_own);

  scratch::edit_tensors(folder, [](scratch::Blobs& blobs) {
    const auto is_copy = [](const auto& entry) {
      const std::string& name = entry.first;
      return name.find(".indexer.") != std::string::npos && !name.starts_with("model.layers.0.");
    };
    EXPECT_EQ(std::erase_if(blobs, is_copy), 10);
  });
  EXPECT_EQ(logits(), with_copies);
}

INSTANTIATE_TEST_SUITE_P(Models, ForwardTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
