#include "train/student.h"

#include "format/scratch.h"
#include "tiny_model.h"
#include "train/gradients.h"
#include "train/pruned_copy.h"
#include "train/sft.h"

namespace nybble {
namespace {

using namespace scratch;
using StudentTest = tiny::ModelTest;

std::vector<Example> some_examples() {
  Random random(2);
  return {Example::from(tiny::random_tokens(random, 40), 1),
          Example::from(tiny::random_tokens(random, 9), 1)};
}

/// The log-probabilities, and then the gradients of an adapter that covers the experts.
std::vector<float> all_results(Model& model) {
  Adapter adapter = tiny::random_adapter(model, 1);
  Trainer trainer(model, &adapter);
  sft_gradients(trainer, some_examples());
  std::vector<float> results = score(model, some_examples(), {})[0];
  std::ranges::copy(flat_gradients(trainer), std::back_inserter(results));
  return results;
}

/// The bytes of a model's routers, norms and biases, and a generous 32 to list each expert.
int64_t bytes_of_its_own(const Model& model) {
  int64_t bytes = 0;
  for (const BlockSpec& block : model.adapter_base().table->blocks) {
    for (const TensorSpec& tensor : block.tensors) {
      bytes += tensor.is_vector() ? 4 * tensor.shape.size() : 0;
      bytes += tensor.role == Role::router ? 2 * tensor.shape.size() : 0;
      bytes += tensor.role == Role::routed_expert ? 32 * tensor.count : 0;
    }
  }
  return bytes;
}

void expect_sharing(const fs::path& source, const fs::path& pruned, const DeviceOptions& device) {
  write_pruned_copy(source, pruned, {4, 0, 2});
  Model alone(pruned, {device});
  auto teacher = std::make_unique<Model>(source, ModelOptions{device});
  const Arena& arena = teacher->backend().arena();
  const int64_t before = arena.live_bytes();
  Student student(pruned, {}, teacher.get(), false);

  const int64_t most = bytes_of_its_own(alone);
  ASSERT_LT(most, alone.weight_bytes() / 10);
  EXPECT_LE(student.model().weight_bytes(), most);
  EXPECT_LE(arena.live_bytes() - before, most + 1024);  // and the rotary frequencies

  // The CPU's weights are a file's pages, which no arena counts: so wipe the student's file.
  const std::vector<float> expected = all_results(alone);
  std::fstream file(pruned / "model.safetensors", std::ios::in | std::ios::out | std::ios::binary);
  for (const Checkpoint checkpoint(pruned); const auto& [name, tensor] : checkpoint.tensors()) {
    if (!name.ends_with(".mlp.gate.weight")) {
      file.seekp(tensor.data - tensor.file->data()) << std::string(tensor.bytes(), '\0');
    }
  }
  file.close();
  teacher.reset();
  EXPECT_EQ(all_results(student.model()), expected);
}

TEST_P(StudentTest, APrunedCopyRunsOnItsTeachersWeightsWithItsOwnBits) {
  expect_sharing(folder() / "model", folder() / "pruned", GetParam().device);
}

TEST_P(StudentTest, SharesExpertsOfWholeTilesInBothEncodings) {
  const std::string config = contents(folder() / "dense" / "config.json");
  make_folder(folder() / "wide");
  put(folder() / "wide" / "config.json",
      std::regex_replace(config, std::regex(R"re(("(hidden|moe_intermediate)_size": )\d+)re"),
                         "$0164"));
  write_random_checkpoint(folder() / "wide", 1);
  quantize_checkpoint(folder() / "wide", folder() / "packed");
  expect_sharing(folder() / "wide", folder() / "pruned", GetParam().device);
  expect_sharing(folder() / "packed", folder() / "pruned-packed", GetParam().device);
}

TEST_P(StudentTest, LoadsForItselfWhatDiffersInOneBit) {
  write_pruned_copy(folder() / "model", folder() / "pruned", {0, 1, 3});
  const int64_t shared = Student(folder() / "pruned", {}, &model(), false).model().weight_bytes();
  const fs::path path = folder() / "pruned" / "model.safetensors";
  std::string bytes = contents(path);
  const StoredTensor expert =
      SafetensorsFile(path).at("model.layers.1.mlp.experts.2.up_proj.weight");
  bytes[expert.data - expert.file->data() + expert.bytes() - 1] ^= 4;
  put(path, bytes);

  Student student(folder() / "pruned", {}, &model(), false);
  EXPECT_GE(student.model().weight_bytes(), shared + 3 * expert.bytes());
  Model alone(folder() / "pruned", {GetParam().device});
  EXPECT_EQ(all_results(student.model()), all_results(alone));
}

TEST_P(StudentTest, StreamsBesideAResidentTeacherOnlyIfItsOwnWeightsPassTheBound) {
  Model alone(folder() / "dense", {GetParam().device});
  const ModelOptions bounded{.memory = {.weights = {.device = alone.weight_bytes() * 9 / 10}}};
  EXPECT_FALSE(Student(folder() / "dense", bounded, &alone, false).model().memory().streamed);

  make_folder(folder() / "other");
  fs::copy(folder() / "dense" / "config.json", folder() / "other");
  write_random_checkpoint(folder() / "other", 7);
  const Model stranger(folder() / "other", {GetParam().device});
  Student student(folder() / "dense", bounded, &stranger, false);
  EXPECT_LE(student.model().weight_bytes(), *bounded.memory.weights.device);
  EXPECT_EQ(all_results(student.model()), all_results(alone));
}

INSTANTIATE_TEST_SUITE_P(Models, StudentTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
