#include "format/adapter_file.h"

#include <cmath>
#include <numeric>

#include "format/scratch.h"

namespace nybble::scratch {
namespace {

std::vector<float> counting(int64_t size, float first) {
  std::vector<float> values(size);
  std::iota(values.begin(), values.end(), first);
  return values;
}

void put_adapter(const fs::path& folder, const std::string& settings, const Blobs& blobs) {
  put(folder / "adapter_config.json", str(R"({"peft_type": "LORA", )", settings, "}"));
  Blobs prefixed;
  for (const auto& [name, blob] : blobs) {
    prefixed["base_model.model." + name] = blob;
  }
  put_tensors(folder / "adapter_model.safetensors", prefixed);
}

Blobs factors(const std::string& module, int64_t rank, Blobs others = {}) {
  others[module + ".lora_A.weight"] = f32({rank, 3});
  others[module + ".lora_B.weight"] = f32({2, rank});
  return others;
}

const std::vector<LoraEntry> kEntries = {{"layers.1.mlp.experts.0.up_proj", {4, 3}, 3, 7.0F / 3},
                                         {"layers.1.o_proj", {2, 5}, 1, 0.3F},
                                         {"layers.11.o_proj", {2, 5}, 3, 2}};

LoraValues values_for(size_t index) {
  const LoraEntry& entry = kEntries[index];
  return {counting(entry.rank * entry.shape.cols, static_cast<float>(index)),
          counting(entry.shape.rows * entry.rank, 100)};
}

TEST(AdapterFile, ReadsBackRanksScalesAndValues) {
  const Folder folder;
  write_adapter(folder / "new", "base", kEntries, values_for);
  const AdapterFile file(folder / "new");
  ASSERT_EQ(file.entries().size(), kEntries.size());
  for (size_t i = 0; i < kEntries.size(); ++i) {
    EXPECT_EQ(file.entries()[i].module, kEntries[i].module);
    EXPECT_EQ(file.entries()[i].shape, kEntries[i].shape);
    EXPECT_EQ(file.entries()[i].scale, kEntries[i].scale);
    EXPECT_EQ(file.read(i).a, values_for(i).a);
    EXPECT_EQ(file.read(i).b, values_for(i).b);
  }
}

TEST(AdapterFile, ACopyOfAWeightMayBeIgnoredAndNoOtherTensor) {
  const Folder folder;
  put_adapter(folder, R"("r": 2)",
              factors("lm_head", 2, {{"lm_head.base_layer.weight", f32({2, 3})}}));
  EXPECT_ERROR(AdapterFile(folder).entries(), "would be lost");
  EXPECT_EQ(AdapterFile::ignoring_copies(folder).entries().size(), 1);
  put_adapter(folder, R"("r": 2)", factors("lm_head", 2, {{"lm_head.other", f32({2, 3})}}));
  EXPECT_ERROR(AdapterFile::ignoring_copies(folder), "would be lost");
}

TEST(AdapterFile, AFailedWriteLeavesTheOldAdapter) {
  const Folder folder;
  put_adapter(folder, R"("r": 2)", factors("q", 2));
  EXPECT_ERROR(write_adapter(folder, "base", kEntries, [](size_t) { return values_for(0); }),
               "layers.1.o_proj do not have its shape");
  EXPECT_EQ(AdapterFile(folder).entries().at(0).module, "q");
  EXPECT_EQ(names_in(folder).size(), 2);
}

TEST(AdapterFile, TheFirstMatchingPatternHolds) {
  const Folder folder;
  put_adapter(folder, R"("r": 4, "lora_alpha": 6, "use_rslora": true, "rank_pattern": {"a.q": 9},
                         "alpha_pattern": {"[ab]\\.q": 12, "q": 1})",
              factors("a.q", 9, factors("ba.q", 4, factors("c.qq", 4))));
  const AdapterFile file(folder);
  EXPECT_EQ(file.entries().at(0).scale, 4);
  EXPECT_EQ(file.entries().at(1).scale, 0.5);
  EXPECT_EQ(file.entries().at(2).scale, 3);
}

TEST(AdapterFile, SplitsStackedExperts) {
  const Folder folder;
  put_adapter(folder, R"("r": 2, "target_parameters": ["gate_up_proj"])",
              {{"mlp.experts.lora_A.weight", f32({6, 1}, counting(6, 0))},
               {"mlp.experts.lora_B.weight", f32({2, 6}, counting(12, 0))}});
  const AdapterFile file(folder);
  ASSERT_EQ(file.entries().size(), 6);
  EXPECT_EQ(file.entries()[3].module, "mlp.experts.1.up_proj");
  EXPECT_EQ(file.read(3).a, (std::vector<float>{2, 3}));
  EXPECT_EQ(file.read(3).b, (std::vector<float>{7, 10}));
}

TEST(AdapterFile, TransposesTheStacksOfEarlyPeftReleases) {
  // Two experts of rank 2, each [2, 3]. Expert 1 has A's last rows, and B's odd columns.
  const Folder folder;
  for (const char* version : {"0.18.1", "0.19.0"}) {
    put_adapter(
        folder,
        str(R"("r": 2, "target_parameters": ["down_proj"], "peft_version": ")", version, "\""),
        {{"mlp.experts.lora_A.weight", f32({4, 2}, counting(8, 0))},
         {"mlp.experts.lora_B.weight", f32({3, 4}, counting(12, 100))}});
    const AdapterFile file(folder);
    ASSERT_EQ(file.entries().size(), 2);
    EXPECT_EQ(file.entries()[1].shape, (Shape{2, 3}));
    EXPECT_EQ(file.read(1).a, (std::vector<float>{101, 105, 109, 103, 107, 111}));
    EXPECT_EQ(file.read(1).b, (std::vector<float>{4, 6, 5, 7}));
  }
}

TEST(AdapterFile, RefusesWhatItWouldMisread) {
  const std::vector<std::tuple<std::string, Blobs, std::string>> faults = {
      {R"("use_dora": true)", factors("q", 8), "use_dora is true"},
      {R"("modules_to_save": ["norm"])", factors("q", 8), "modules_to_save"},
      {R"("bias": "all")", factors("q", 8), "bias is \"all\""},
      {R"("init_lora_weights": "pissa_niter_4")", factors("q", 8), "changes the base weights"},
      {R"("init_lora_weights": "OLoRA")", factors("q", 8), "changes the base weights"},
      {R"("use_next_year": true)", factors("q", 8), "use_next_year is true"},
      {R"("next_year_config": {"a": 1})", factors("q", 8), "only plain LoRA"},
      {R"("alpha_pattern": {"\\Aq": 2})", factors("q", 8), "write ^ and $"},
      {R"("rank_pattern": {"(": 2})", factors("q", 8), "not a regular expression"},
      {R"("r": 4)", factors("q", 8), "q has rank 8, but adapter_config.json says 4"},
      {R"("r": 8)", factors("q", 8, {{"q.bias", f32({2})}}), "q.bias is not a LoRA factor"},
      {R"("r": 8)", {{"q.lora_A.weight", f32({8, 3})}}, "no tensor base_model.model.q.lora_B"},
      {R"("r": 8)", {{"q.lora_B.weight", f32({3, 8})}}, "no tensor base_model.model.q.lora_A"},
      {R"("r": 8)", factors("mlp.experts", 8), "target_parameters does not name"},
      {R"("r": 8)", {}, "holds no LoRA factors"}};
  const Folder folder;
  for (const auto& [settings, blobs, message] : faults) {
    put_adapter(folder, settings, blobs);
    EXPECT_ERROR(AdapterFile{folder}, message);
  }
  put_adapter(folder, R"("r": 1)",
              {{"q.lora_A.weight", f32({1, 1}, {NAN})}, {"q.lora_B.weight", f32({1, 1})}});
  EXPECT_ERROR(AdapterFile(folder).read(0), "factors for q hold a NaN");
}

}  // namespace
}  // namespace nybble::scratch
