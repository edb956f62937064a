#include "compress/merge.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "format/codecs.h"
#include "format/scratch.h"
#include "tiny_model.h"

namespace nybble {
namespace {

using namespace scratch;

constexpr Shape kExpertShape{32, 48};
constexpr float kWeightSize = 0.15F;
constexpr const char* kGate = "model.layers.1.mlp.experts.0.gate_proj";
constexpr const char* kUp = "model.layers.1.mlp.experts.0.up_proj";

class MergeTest : public testing::Test {
 protected:
  void SetUp() override {
    tiny::write_model(folder_ / "dense", tiny::kGlm);
    quantize_checkpoint(folder_ / "dense", folder_ / "packed", {.scales = Scales::modelopt});
  }

  /// Of rank 4, with updates of about `size` times the weights'.
  void write_lora(const std::vector<std::string>& modules, float size, Shape shape = kExpertShape) {
    std::vector<LoraEntry> entries;
    entries.reserve(modules.size());
    for (const std::string& module : modules) {
      entries.push_back({module, shape, 4, 1});
    }
    Random random(3);
    const auto draw = [&](int64_t count, float factor) {
      std::vector<float> values(count);
      std::ranges::generate(values, [&] { return factor * random.normal(); });
      return values;
    };
    write_adapter(folder_ / "adapter", "base", entries, [&](size_t) {
      return LoraValues{draw(4 * shape.cols, 0.5F), draw(4 * shape.rows, size * kWeightSize)};
    });
  }

  static std::vector<std::string> all_gates_and_ups() {
    std::vector<std::string> modules;
    modules.reserve(20);
    for (int index = 0; index < 20; ++index) {
      modules.push_back(str("model.layers.", 1 + index / 10, ".mlp.experts.", index % 5,
                            index % 10 < 5 ? ".gate_proj" : ".up_proj"));
    }
    return modules;
  }

  Json merge(const std::string& source, const std::string& out, const MergeOptions& options = {}) {
    return Json::parse(
        merge_adapter(folder_ / source, folder_ / "adapter", folder_ / out, options));
  }

  /// The distance of a merged matrix from the old one plus its update, over the latter's norm.
  double merge_error(const std::string& source, const std::string& out, const std::string& module) {
    const auto decoded = [&](const std::string& model) {
      return decode_matrix(Checkpoint(folder_ / model, Encoding::f32).matrix(module, kExpertShape));
    };
    std::vector<float> wanted = decoded(source);
    const AdapterFile adapter(folder_ / "adapter");
    if (adapter.entries().front().module == module) {
      const LoraValues lora = adapter.read(0);
      for (int64_t i = 0; i < 4 * kExpertShape.size(); ++i) {
        const int64_t place = i / 4;
        wanted[place] += lora.b[place / 48 * 4 + i % 4] * lora.a[i % 4 * 48 + place % 48];
      }
    }
    const std::vector<float> merged = decoded(out);
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < wanted.size(); ++i) {
      error += std::pow(merged[i] - wanted[i], 2);
      size += std::pow(wanted[i], 2);
    }
    return std::sqrt(error / size);
  }

  /// The tensors whose bytes differ. Both models must have the same names, types and shapes.
  std::set<std::string> changed(const std::string& source, const std::string& out) {
    const Blobs before = tensors_in(folder_ / source);
    const Blobs after = tensors_in(folder_ / out);
    EXPECT_EQ(before.size(), after.size());
    std::set<std::string> names;
    for (const auto& [name, blob] : before) {
      EXPECT_TRUE(blob.dtype == after.at(name).dtype && blob.shape == after.at(name).shape) << name;
      if (blob != after.at(name)) {
        names.insert(name);
      }
    }
    return names;
  }

  Folder folder_;
};

TEST_F(MergeTest, NearestRoundingErasesASmallUpdateAndSaysSo) {
  write_lora(all_gates_and_ups(), 0.005F);
  const Json report = merge("packed", "out", {.rounding = MergeRounding::nearest});
  EXPECT_NEAR(report["update_size"], 0.005, 0.001);
  EXPECT_LT(report["survived"], 0.05);
  ASSERT_EQ(report["warnings"].size(), 1);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "survived rounding", report["warnings"][0].dump());
}

TEST_F(MergeTest, TheDefaultKeepsASmallUpdateAndWarnsOfTheNoise) {
  write_lora(all_gates_and_ups(), 0.005F);
  const Json report = merge("packed", "out");
  // About 500 weights move, so chance gives 6%. The noise is the root of step * |update|: 6.5
  // updates, for steps of 0.27 weights.
  EXPECT_NEAR(report["survived"], 1, 0.15);
  EXPECT_NEAR(report["noise"], 6.5, 1);
  EXPECT_EQ(report["layers"].size(), 2);
  EXPECT_EQ(report["layers"][1]["matrices"], 10);
  ASSERT_EQ(report["warnings"].size(), 1);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "added noise", report["warnings"][0].dump());

  const Json widened = merge("packed", "wide", {.dequantize = true});
  EXPECT_NEAR(widened["survived"], 1, 0.01);
  EXPECT_TRUE(widened["warnings"].empty());
}

TEST_F(MergeTest, OnlyTheAdaptedMatrixChanges) {
  write_lora({kGate}, 0.02F);
  merge("packed", "out");
  std::set<std::string> names = changed("packed", "out");
  names.erase(str(kGate, ".weight_scale"));
  EXPECT_EQ(names, std::set{str(kGate, ".weight")});
}

TEST_F(MergeTest, AFusedPairTakesALargerGlobalScaleTogether) {
  write_lora({kGate}, 3);
  EXPECT_TRUE(merge("packed", "out")["warnings"].empty());
  const Checkpoint merged(folder_ / "out");
  const float scale = merged.matrix(kGate, kExpertShape).global_scale;
  EXPECT_GE(scale, 2 * Checkpoint(folder_ / "packed").matrix(kGate, kExpertShape).global_scale);
  EXPECT_EQ(merged.matrix(kUp, kExpertShape).global_scale, scale);
  EXPECT_LT(merge_error("packed", "out", kGate), 0.09);
  EXPECT_EQ(merge_error("packed", "out", kUp), 0);
}

TEST_F(MergeTest, Fp8StaysFp8AndGrowsWhereItMust) {
  // Blocks of 16 by 32 leave narrower ones at the right edge.
  Json config = read_json(folder_ / "dense" / "config.json");
  config["quantization_config"] = {{"quant_method", "fp8"}, {"weight_block_size", {16, 32}}};
  write_json(folder_ / "dense" / "config.json", config);
  const std::vector<float> scales{1e-3F, 1.1e-3F, 1.2e-3F, 1.3e-3F};
  const auto weights = decode_matrix(Checkpoint(folder_ / "dense").matrix(kGate, kExpertShape));
  std::vector<uint8_t> codes(weights.size());
  for (size_t i = 0; i < codes.size(); ++i) {
    codes[i] = float_to_e4m3(weights[i] / scales[i / 48 / 16 * 2 + i % 48 / 32]);
  }
  edit_tensors(folder_ / "dense", [&](Blobs& blobs) {
    blobs[str(kGate, ".weight")] = {"F8_E4M3", {32, 48}, bytes_of(codes)};
    blobs[str(kGate, ".weight_scale_inv")] = f32({2, 2}, scales);
  });

  write_lora({kGate}, 0.005F);
  EXPECT_NEAR(merge("dense", "small")["survived"], 1, 0.2);
  EXPECT_EQ(changed("dense", "small"), std::set{str(kGate, ".weight")});
  write_lora({kGate}, 3);
  EXPECT_EQ(merge("dense", "large")["formats"][0]["format"], "fp8");
  EXPECT_EQ(changed("dense", "large").size(), 2);
  EXPECT_LT(merge_error("dense", "large", kGate), 0.03);
  merge("dense", "wide", {.dequantize = true});
  EXPECT_LT(merge_error("dense", "wide", kGate), 0.002);
}

TEST_F(MergeTest, Fp8KeepsScalesThatAreExponents) {
  const auto weights = decode_matrix(Checkpoint(folder_ / "dense").matrix(kGate, kExpertShape));
  std::vector<uint8_t> codes(weights.size());
  std::ranges::transform(weights, codes.begin(), [](float w) { return float_to_e4m3(w * 1024); });
  edit_tensors(folder_ / "dense", [&](Blobs& blobs) {
    blobs[str(kGate, ".weight")] = {"F8_E4M3", {32, 48}, bytes_of(codes)};
    blobs[str(kGate, ".weight_scale_inv")] = {"F8_E8M0", {1, 1}, std::string(1, 127 - 10)};
  });
  write_lora({kGate}, 3);
  EXPECT_EQ(merge("dense", "large")["formats"][0]["format"], "fp8");
  EXPECT_EQ(changed("dense", "large").size(), 2);
  EXPECT_LT(merge_error("dense", "large", kGate), 0.03);
}

TEST_F(MergeTest, ResumesToTheSameBytesAndFiguresOnAnyThreads) {
  write_lora(all_gates_and_ups(), 0.05F);
  MergeOptions options{.threads = 1, .shards = {.shard_bytes = 20'000}};
  const Json whole = merge("packed", "whole", options);
  options.threads = 3;
  options.on_progress = [](int64_t done, int64_t total) {
    require(done < total * 3 / 4, "killed");
  };
  EXPECT_ERROR(merge("packed", "out", options), "killed");
  EXPECT_FALSE(is_present(folder_ / "out" / "config.json"));
  options.on_progress = {};
  const Json resumed = merge("packed", "out", options);
  EXPECT_GT(resumed["resumed_files"], 1);
  EXPECT_EQ(resumed["layers"], whole["layers"]);
  EXPECT_TRUE(changed("whole", "out").empty());
}

TEST_F(MergeTest, RefusesAdaptersThatDoNotFitAndWritesNothing) {
  write_lora({"model.layers.1.mlp.experts.5.up_proj"}, 1);
  EXPECT_ERROR(merge("packed", "out"), "does not fit this model: its model.layers.1.mlp.experts.5");
  write_lora({kGate}, 1, {48, 32});
  EXPECT_ERROR(merge("packed", "out"), "does not fit this model");
  write_lora({kGate}, NAN);
  EXPECT_ERROR(merge("packed", "out"), "hold a NaN or an infinity");
  EXPECT_FALSE(is_present(folder_ / "out"));
  write_lora({kGate}, 1);
  EXPECT_ERROR(merge("packed", "packed"), "is the source");
}

TEST(MergeRoundingTest, EachColumnKeepsItsOwnShareOfAnUpdateThatAllRowsHave) {
  constexpr int kRows = 20'000;
  MergedRow row(6);
  row.base = {0, 1, -1, 4, -6, 0.5F};
  row.update = {-0.01F, 0.05F, 0.02F, -0.04F, 0.1F, 0};
  std::vector<double> means(row.base.size());
  for (int index = 0; index < kRows; ++index) {
    row.round(Grid::e2m1, MergeRounding::preserving, (index + 0.5F) / kRows);
    for (size_t col = 0; col < means.size(); ++col) {
      means[col] += (e2m1_to_float(row.codes[col]) - row.base[col]) / kRows;
    }
  }
  for (size_t col = 0; col < means.size(); ++col) {
    EXPECT_NEAR(means[col], row.update[col], 2e-4);
  }
}

TEST(MergeRoundingTest, F16RoundsToNearestWithTiesToEven) {
  MergedRow row(4);
  for (uint16_t code = 0; code < 0x7BFF; ++code) {
    const float middle = (f16_to_float(code) + f16_to_float(code + 1)) / 2;
    row.base = {std::nextafter(middle, 0.0F), middle, std::nextafter(middle, 1e9F), -middle};
    row.round(Grid::f16, MergeRounding::nearest, 0);
    const auto next = static_cast<uint16_t>(code + 1);
    const uint16_t even = code % 2 == 0 ? code : next;
    ASSERT_EQ(row.codes, (std::vector{code, even, next, static_cast<uint16_t>(even | 0x8000)}));
  }
}

}  // namespace
}  // namespace nybble
