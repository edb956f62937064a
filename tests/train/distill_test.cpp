#include "train/distill.h"

#include "format/scratch.h"
#include "tiny_model.h"
#include "train/gradients.h"
#include "train/pruned_copy.h"
#include "train/student.h"
#include "train/top_logits.h"

namespace nybble {
namespace {

using namespace scratch;

std::vector<Example> some_examples() {
  Random random(11);
  std::vector<Example> examples;
  for (const int length : {2, 9, 1, 40, 30}) {
    examples.push_back(Example::from(tiny::random_tokens(random, length), 1 + length / 4));
  }
  return examples;
}

double mean_kl(const Divergences& figures) {
  return summarize({&figures, 1}).kl;
}

class DistillTest : public tiny::ModelTest {
 protected:
  /// Of the model, with routers to train.
  std::unique_ptr<Student> pruned_student() {
    write_pruned_copy(folder() / "model", folder() / "pruned", {0, 2, 3});
    return std::make_unique<Student>(folder() / "pruned", ModelOptions(), &model(), true);
  }

  fs::path cached(const std::string& name, const TopLogitsOptions& options) {
    write_top_logits({&model()}, some_examples(), folder() / name, options);
    return folder() / name;
  }
};

TEST_P(DistillTest, TrainingTheRoutersLowersTheKlAndLeavesTheTeacherAlone) {
  const auto student = pruned_student();
  const LiveTeacher teacher({&model()});
  const auto teacher_scores = score(model(), some_examples(), {});
  const double before = summarize(divergences({&model()}, {&student->model()}, some_examples())).kl;

  Trainer trainer(student->model(), nullptr, student->routers());
  EXPECT_NEAR(mean_kl(distill_gradients(trainer, teacher, some_examples())), before, 1e-12);
  for (int step = 0; step < 20; ++step) {
    distill_gradients(trainer, teacher, some_examples());
    trainer.update(1e-2F);
  }
  EXPECT_LT(mean_kl(distill_loss({&student->model()}, teacher, some_examples())), 0.9 * before);
  EXPECT_EQ(score(model(), some_examples(), {}), teacher_scores);
}

TEST_P(DistillTest, RecomputationGivesTheSameGradientBits) {
  const auto student = pruned_student();
  const auto gradients = [&](bool recompute) {
    Trainer trainer(student->model(), nullptr, student->routers(), {.recompute = recompute});
    distill_gradients(trainer, LiveTeacher({&model()}), some_examples());
    return flat_gradients(trainer);
  };
  EXPECT_EQ(gradients(true), gradients(false));
}

TEST_P(DistillTest, ACacheOfEveryTokenTeachesAsTheLiveTeacherDoes) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Trainer trainer(model(), &adapter, {.batch_tokens = 45});
  std::vector<Example> examples = some_examples();
  const CachedTeacher teacher(cached("all", {.top_k = 1000}), examples, tiny::kVocabulary);
  std::ranges::reverse(examples);

  const Divergences live = distill_gradients(trainer, LiveTeacher({&model()}), examples);
  const std::vector<float> expected = flat_gradients(trainer);
  const Divergences figures = distill_gradients(trainer, teacher, examples);
  EXPECT_LT(relative_error(figures.kl, live.kl), 1e-5);
  EXPECT_EQ(figures.reference_logprobs, live.reference_logprobs);
  EXPECT_EQ(figures.agreements, live.agreements);
  // In bf16, the two gradients of the logits round apart now and then, and that spreads.
  const bool exact = GetParam().device.activations == DType::f32;
  EXPECT_LT(relative_error(flat_gradients(trainer), expected), exact ? 1e-5 : 2e-2);
}

TEST_P(DistillTest, AShortCacheBoundsTheKlFromBelowAndIsZeroForTheTeacher) {
  const Adapter adapter = tiny::random_adapter(model(), 1);
  const CachedTeacher teacher(cached("top", {.top_k = 8}), some_examples(), tiny::kVocabulary);
  const auto whole =
      distill_loss({&model(), &adapter}, LiveTeacher({&model()}), some_examples()).kl;
  const auto coarse = distill_loss({&model(), &adapter}, teacher, some_examples()).kl;
  for (size_t token = 0; token < whole.size(); ++token) {
    EXPECT_GT(coarse[token], 0);
    EXPECT_LT(coarse[token], whole[token]);
  }
  EXPECT_EQ(mean_kl(distill_loss({&model()}, teacher, some_examples())), 0);
}

TEST_P(DistillTest, AnInterruptedCacheGoesOnFromItsSoundRecords) {
  const std::string whole = contents(cached("whole", {.top_k = 4}));
  std::string torn = whole.substr(0, whole.size() - 10);
  torn[200] ^= 1;  // in the second record
  put(folder() / "resumed.partial", torn);
  std::vector<int64_t> reported;
  const auto note = [&](int64_t done, int64_t /*total*/) { reported.push_back(done); };
  EXPECT_EQ(contents(cached("resumed", {.top_k = 4, .batch_tokens = 1, .on_progress = note})),
            whole);
  EXPECT_EQ(reported, (std::vector<int64_t>{1 + 6, 1 + 6 + 29, 1 + 6 + 29 + 22}));

  put(folder() / "other.partial", torn);
  EXPECT_EQ(contents(cached("other", {.top_k = 5})), contents(cached("fresh", {.top_k = 5})));
}

TEST_P(DistillTest, ACacheOfSomethingElseIsRefused) {
  const fs::path file = cached("top", {.top_k = 4, .teacher_id = 7});
  const std::vector<Example> examples = some_examples();
  std::vector<Example> others = examples;
  others[3].tokens[0] ^= 1;
  const int size = tiny::kVocabulary;
  EXPECT_ERROR(CachedTeacher(file, others, size), "was written for other data");
  EXPECT_ERROR(CachedTeacher(file, examples, size + 1), "a vocabulary of 101 tokens");
  EXPECT_ERROR(CachedTeacher(file, examples, size, 8), "another teacher");
  EXPECT_ERROR(distill_loss({&model()}, CachedTeacher(file, examples, size), others),
               "does not hold sequence 4");
  EXPECT_ERROR(CachedTeacher(folder() / "model" / "config.json", examples, size),
               "is not a file of");

  const std::string whole = contents(file);
  const auto with_byte_changed = [&](size_t place) {
    std::string bytes = whole;
    bytes[place] ^= 2;
    put(file, bytes);
    return CachedTeacher(file, examples, size);
  };
  EXPECT_ERROR(with_byte_changed(16), "is of version 3");
  EXPECT_ERROR(distill_loss({&model()}, with_byte_changed(500), examples), "is damaged");
  put(file, whole.substr(0, 500));
  EXPECT_ERROR(CachedTeacher(file, examples, size), "is cut short");
}

INSTANTIATE_TEST_SUITE_P(Models, DistillTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
