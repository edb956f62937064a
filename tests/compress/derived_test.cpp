#include "compress/derived.h"

#include <nlohmann/json.hpp>

#include "format/scratch.h"

namespace nybble::scratch {
namespace {

class Derived : public testing::Test {
 protected:
  void SetUp() override {
    put(source / "config.json", R"({"n": 4})");
    put(source / "tokenizer.json", "tokens");
    put(source / "nybble-report.html", "about the source");
    put_tensors(source / "model.safetensors",
                {{"a", f32({1}, {1})}, {"b", f32({1}, {2})}, {"c", f32({1}, {3})}});
  }

  /// Copies each tensor to a shard of its own, with its value over three as its figure.
  Json run(const fs::path& folder, const std::string& job, const std::string& failing = "") {
    const Checkpoint checkpoint(source);
    DerivedCheckpoint derived(checkpoint, folder, {.job = job, .shards = {.shard_bytes = 4}});
    std::vector<WriteStep> steps;
    for (const auto& entry : checkpoint.tensors()) {
      const StoredTensor& tensor = entry.second;
      steps.push_back(copy_step(tensor));
      steps.back().write = [&, copy = steps.back().write](ShardWriter& writer) {
        copy(writer);
        require(tensor.name != failing, "interrupted");
        written += tensor.name;
        return Figures{tensor.floats()[0] / 3.0};
      };
    }
    written.clear();
    EXPECT_EQ(derived.write(steps), (std::vector<Figures>{{1 / 3.0}, {2 / 3.0}, {1}}));
    derived.config()["n"] = 3;
    return derived.commit();
  }

  const Folder root;
  const fs::path source = root / "source";
  const fs::path out = root / "out";
  std::string written;
};

TEST_F(Derived, ResumesToTheBytesOfAnUninterruptedRun) {
  EXPECT_ERROR(run(out, "job", "c"), "interrupted");
  EXPECT_EQ(names_in(out), std::set<std::string>{".partial"});
  EXPECT_EQ(run(out, "job")["resumed_files"], 2);
  EXPECT_EQ(written, "c");

  EXPECT_EQ(run(root / "whole", "job")["copied_files"], Json::array({"tokenizer.json"}));
  EXPECT_EQ(names_in(out), names_in(root / "whole"));
  for (const std::string& name : names_in(out)) {
    EXPECT_EQ(contents(out / name), contents(root / "whole" / name)) << name;
  }
  EXPECT_EQ(read_json(out / "config.json")["n"], 3);
}

TEST_F(Derived, StartsAfreshForAnotherJobOrAChangedSource) {
  EXPECT_ERROR(run(out, "job", "c"), "interrupted");
  EXPECT_ERROR(run(out, "other", "c"), "interrupted");
  EXPECT_EQ(written, "ab");
  const fs::path weights = source / "model.safetensors";
  fs::last_write_time(weights, fs::last_write_time(weights) + std::chrono::seconds(1));
  EXPECT_EQ(run(out, "other")["resumed_files"], 0);
  EXPECT_EQ(written, "abc");
}

TEST_F(Derived, KeepsTheCallersStateForTheSameJobOnly) {
  const Checkpoint checkpoint(source);
  put(DerivedCheckpoint(checkpoint, out, {.job = "job"}).scratch() / "sums", "12");
  EXPECT_EQ(contents(DerivedCheckpoint(checkpoint, out, {.job = "job"}).scratch() / "sums"), "12");
  EXPECT_TRUE(fs::is_empty(DerivedCheckpoint(checkpoint, out, {.job = "other"}).scratch()));
}

TEST_F(Derived, RefusesItsSourceAndAFullDisk) {
  fs::create_directory_symlink(source, root / "link");
  EXPECT_ERROR(run(root / "link", "job"), "is the source");
  EXPECT_ERROR(run(root / "link" / "new" / "inner", "job"), "is inside the source");
  EXPECT_FALSE(fs::exists(source / "new"));
  const Checkpoint checkpoint(source);
  const WriteStep vast = {.outputs = {{"vast", "F32", {int64_t{1} << 48}}}};
  EXPECT_ERROR(DerivedCheckpoint(checkpoint, out, {}).write({vast}), "MB are needed");
  EXPECT_FALSE(fs::exists(out));
}

}  // namespace
}  // namespace nybble::scratch
