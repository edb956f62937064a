#include "compress/layer_pass.h"

#include <gmock/gmock.h>

#include <numeric>

#include "tiny_model.h"

namespace nybble {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<float> widened(Backend& backend, const Tensor& x) {
  const Tensor wide = backend.empty(DType::f32, x.shape());
  backend.convert(x, wide);
  return backend.download<float>(wide);
}

class LayerPassTest : public tiny::ModelTest {
 protected:
  /// On both sides of index_topk, so that only some batches carry a selection.
  static std::vector<std::vector<Token>> sequences() {
    Random random(5);
    std::vector<std::vector<Token>> rows;
    for (const int length : {7, 1, 8, 45, 9, 20, 3}) {
      rows.push_back(tiny::random_tokens(random, length));
    }
    return rows;
  }

  LayerPassOptions options() const {
    return {.model = {GetParam().device}, .work = folder() / "work", .batch_tokens = 30};
  }

  std::vector<float> whole_forward() {
    const std::vector<std::vector<Token>> rows = sequences();
    std::vector<float> states;
    for (const std::vector<Token>& row : rows) {
      std::vector<int32_t> outputs(row.size());
      std::iota(outputs.begin(), outputs.end(), 0);
      const Segment segment = {row};
      const Batch batch = pack_batch(model().backend(), {&segment, 1}, outputs, nullptr);
      const Var result = model().forward(model().context(), batch, nullptr);
      std::ranges::copy(widened(model().backend(), result.value), std::back_inserter(states));
    }
    return states;
  }

  static std::vector<float> finish(LayerPass& pass) {
    const Model& model = pass.model();
    pass.advance_to(model.config().layers);
    std::vector<float> states;
    pass.for_each_batch([&](const PassBatch& batch) {
      const Var normed = model.final_norm(model.context(), {batch.hidden});
      std::ranges::copy(widened(model.backend(), normed.value), std::back_inserter(states));
    });
    return states;
  }
};

TEST_P(LayerPassTest, GivesTheBitsOfAWholeForwardPassFromOneBlockAtATime) {
  LayerPassOptions temporary = options();
  temporary.work.clear();
  LayerPass pass(folder() / "model", sequences(), temporary);
  EXPECT_EQ(finish(pass), whole_forward());

  int64_t largest = 0;
  for (int64_t block = 0; block <= model().config().layers; ++block) {
    largest = std::max(largest, model().weights().block(block)->bytes());
  }
  EXPECT_EQ(pass.model().weight_bytes(), largest);

  pass.advance_to(1);
  EXPECT_EQ(pass.layer(), 1);
  EXPECT_EQ(finish(pass), whole_forward());
}

TEST_P(LayerPassTest, GoesOnFromTheLastWholeLayer) {
  LayerPassOptions cancelled = options();
  cancelled.on_progress = [&](int64_t done, int64_t total) {
    require(done <= total / model().config().layers + 20, "cancelled");
  };
  {
    LayerPass pass(folder() / "model", sequences(), cancelled);
    EXPECT_THROW(finish(pass), Error);
    EXPECT_THAT([&] { pass.commit(); }, ThrowsMessage<Error>(HasSubstr("layer 1 has not run")));
  }
  LayerPass pass(folder() / "model", sequences(), options());
  EXPECT_EQ(pass.layer(), 1);
  EXPECT_EQ(finish(pass), whole_forward());
}

TEST_P(LayerPassTest, StartsAfreshForOtherTokensOrAnotherJob) {
  LayerPass(folder() / "model", sequences(), options()).advance_to(1);
  std::vector<std::vector<Token>> others = sequences();
  others[3][10] = (others[3][10] + 1) % tiny::kVocabulary;
  LayerPass changed(folder() / "model", others, options());
  EXPECT_EQ(changed.layer(), 0);

  changed.advance_to(1);
  LayerPassOptions another = options();
  another.job = "another";
  EXPECT_EQ(LayerPass(folder() / "model", others, another).layer(), 0);

  others[2][0] = tiny::kVocabulary;
  EXPECT_THAT([&] { LayerPass(folder() / "model", others, options()); },
              ThrowsMessage<Error>(HasSubstr("sequence 3 holds the token id 101")));
}

INSTANTIATE_TEST_SUITE_P(Models, LayerPassTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
