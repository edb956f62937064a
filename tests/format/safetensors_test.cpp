#include "format/safetensors.h"

#include "format/output_folder.h"
#include "format/scratch.h"
#include "format/shards.h"

namespace nybble::scratch {
namespace {

std::string file_with(const std::string& header, size_t data_bytes) {
  return bytes_of(std::vector<uint64_t>{header.size()}) + header + std::string(data_bytes, '\0');
}

std::string entry(const std::string& name, int begin, int end, const std::string& shape = "[2]") {
  return str('"', name, R"(":{"dtype":"F32","shape":)", shape, R"(,"data_offsets":[)", begin, ",",
             end, "]}");
}

TEST(Safetensors, ReadsUnalignedTensorsAndMetadata) {
  const Folder folder;
  std::string header = str("{", entry("a", 0, 8), R"(,"__metadata__":{"step":"7"}})");
  header.append(header.size() % 2 == 0 ? 1 : 0, ' ');
  put(folder / "f", file_with(header, 0) + bytes_of(std::vector<float>{1.5, -2}));
  const SafetensorsFile file(folder / "f");
  EXPECT_EQ(file.at("a").floats(), (std::vector<float>{1.5, -2}));
  EXPECT_EQ(file.metadata().at("step"), "7");
  EXPECT_ERROR(file.at("b"), "has no tensor b");
}

TEST(Safetensors, NamesWhatIsWrongWithAFile) {
  const std::string two = str("{", entry("a", 0, 8), ",", entry("b", 8, 16), "}");
  const std::vector<std::pair<std::string, std::string>> faults = {
      {"", "is empty"},
      {"abc", "truncated"},
      {"<!DOCTYPE html><html>", "not a safetensors file"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"},
      {file_with(two, 16).substr(0, 30), "truncated within its header"},
      {file_with(two, 13), "3 bytes before the end of b"},
      {file_with(two, 17), "1 bytes follow"},
      {file_with(R"({"a":{"dtype":"F32"}})", 0), "damaged header at a"},
      {file_with(R"({"a":3})", 0), "damaged header at a"},
      {file_with(R"({"a":)", 0), "damaged header"},
      {file_with(R"({"a":{"dtype":"Q4","shape":[]}})", 0), "a has the unknown type Q4"},
      {file_with(str("{", entry("a", 0, 12), "}"), 12), "a is F32 [2] but spans"},
      {file_with(str("{", entry("a", -8, 0), "}"), 8), "a is F32 [2] but spans"},
      {file_with(str("{", entry("a", 0, 8, "[-1,-2]"), "}"), 8), "a has an impossible shape"},
      {file_with(str("{", entry("a", 0, 0, "[4294967296,4294967296]"), "}"), 0), "impossible"},
      {file_with(str("{", entry("a", 0, 8), ",", entry("b", 4, 12), "}"), 12), "b overlaps"},
      {file_with(str("{", entry("a", 0, 8), ",", entry("a", 8, 16), "}"), 16), "lists a twice"}};
  const Folder folder;
  for (const auto& [bytes, message] : faults) {
    put(folder / "bad.safetensors", bytes);
    EXPECT_ERROR(SafetensorsFile(folder / "bad.safetensors"), message);
    EXPECT_ERROR(SafetensorsFile(folder / "bad.safetensors"), "bad.safetensors");
  }
}

TEST(Safetensors, WritesInPiecesAndAlignsEveryTensor) {
  const Folder folder;
  SafetensorsWriter writer(
      folder / "f",
      {{"odd", "U8", {3}}, {"none", "F32", {0}}, {"half", "BF16", {1}}, {"one", "F32", {}}},
      {{"note", "a \"quote\""}});
  writer.append("ab", 2);
  writer.append("cdefg", 5);
  EXPECT_ERROR(writer.commit(), "lacks 2 bytes");
  EXPECT_ERROR(writer.append("hij", 3), "more bytes");
  writer.append("hi", 2);
  writer.commit();

  const SafetensorsFile file(folder / "f");
  EXPECT_EQ(bytes_of(file.at("odd")), "abc");
  EXPECT_EQ(bytes_of(file.at("half")), "de");
  EXPECT_EQ(bytes_of(file.at("one")), "fghi");
  EXPECT_EQ(reinterpret_cast<uintptr_t>(file.at("one").data) % 4, 0);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(file.at("half").data) % 2, 0);
  EXPECT_EQ(file.metadata().at("note"), "a \"quote\"");
}

TEST(Safetensors, AnUnfinishedWriteLeavesTheOldFile) {
  const Folder folder;
  put(folder / "f", "old");
  SafetensorsWriter(folder / "f", {{"a", "U8", {4}}}).append("ab", 2);
  EXPECT_EQ(contents(folder / "f"), "old");
  EXPECT_EQ(names_in(folder), std::set<std::string>{"f"});
}

const std::vector<std::vector<TensorHeader>> kModules = {
    {{"a", "U8", {3}}}, {{"b", "U8", {2}}, {"b_scale", "U8", {3}}}, {{"c", "U8", {1}}}};

TEST(Shards, KeepAModuleTogether) {
  const Folder folder;
  ShardWriter writer(folder, kModules, {.shard_bytes = 5});
  writer.append("aaabbsssc", 9);
  writer.commit();
  const Checkpoint checkpoint(folder);
  EXPECT_EQ(checkpoint.files().size(), 3);
  EXPECT_EQ(checkpoint.find("b")->file, checkpoint.find("b_scale")->file);
  EXPECT_EQ(checkpoint.find("c")->file->path().filename(), "model-00003-of-00003.safetensors");
  EXPECT_EQ(bytes_of(*checkpoint.find("b_scale")), "sss");
  EXPECT_ERROR(ShardWriter(folder, kModules), "already holds weights");
}

TEST(Shards, AnUnfinishedWriteLeavesNothing) {
  const Folder folder;
  ShardWriter(folder, kModules, {.shard_bytes = 5}).append("aaabb", 5);
  EXPECT_TRUE(fs::is_empty(folder));
  EXPECT_ERROR(ShardWriter(folder, {{{"vast", "F32", {int64_t{1} << 48}}}}), "MB are needed");
}

TEST(OutputFolder, ClearsAKilledRunButNotALiveOne) {
  const Folder folder;
  put(folder / ".partial" / "files" / "stale", "x");
  {
    OutputFolder output(folder);
    put(output.path() / "config.json", "{}");
    EXPECT_ERROR(OutputFolder{folder}, "another process is writing");
    output.commit();
  }
  EXPECT_EQ(names_in(folder), std::set<std::string>{"config.json"});
  EXPECT_ERROR(OutputFolder{folder}, "already holds config.json");
}

TEST(OutputFolder, TakesBackWhatAnInterruptedCommitMoved) {
  const Folder folder;
  {
    OutputFolder output(folder, "job");
    put(output.path() / "weights", "x");
    put(output.path() / "config.json", "{}");
    put(folder / "config.json" / "in the way", "");
    EXPECT_ERROR(output.commit(), "cannot write");
  }
  fs::remove_all(folder / "config.json");
  EXPECT_EQ(names_in(folder), (std::set<std::string>{".partial", "weights"}));
  const OutputFolder again(folder, "job");
  EXPECT_EQ(names_in(folder), std::set<std::string>{".partial"});
  EXPECT_EQ(contents(again.path() / "weights"), "x");
}

}  // namespace
}  // namespace nybble::scratch
