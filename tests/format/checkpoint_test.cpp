#include "format/checkpoint.h"

#include <cmath>

#include "format/codecs.h"
#include "format/scratch.h"

namespace nybble::scratch {
namespace {

constexpr Shape kShape = {1, 16};
constexpr const char* kIndex = "model.safetensors.index.json";

/// Its first two weights are 0.5 and -6, under a block scale of 2.
const Blob kCodes = {"U8", {1, 8}, "\xF1"};
const Blob kScales = {"F8_E4M3", {1, 1}, "@"};

Blobs modelopt() {
  return {{"m.weight", kCodes}, {"m.weight_scale", kScales}, {"m.weight_scale_2", f32({}, {4})}};
}

Blobs compressed_tensors() {
  return {{"m.weight_packed", kCodes},
          {"m.weight_scale", kScales},
          {"m.weight_global_scale", f32({1}, {4})}};
}

/// Its first two weights are 2 and -448, under a scale of 3.
Blobs fp8() {
  return {{"m.weight", {"F8_E4M3", {1, 16}, "@\xFE"}}, {"m.weight_scale_inv", f32({1, 1}, {3})}};
}

Blobs with(Blobs blobs, const std::string& name, const Blob& blob) {
  blobs[name] = blob;
  return blobs;
}

Blobs without(Blobs blobs, const std::string& name) {
  blobs.erase(name);
  return blobs;
}

/// Reads them after the checkpoint is gone.
std::vector<float> first_two_weights(const Blobs& blobs) {
  const Folder folder;
  put_tensors(folder / "model.safetensors", blobs);
  const HostMatrix matrix = Checkpoint(folder).matrix("m", kShape);
  const std::vector<float> values = decode_matrix(matrix);
  return {values[0], values[1]};
}

TEST(Checkpoint, TellsEncodingsByTheirTensors) {
  using Floats = std::vector<float>;
  const std::string halves = bytes_of(std::vector<uint16_t>{0x3C00, 0xC000});
  EXPECT_EQ(first_two_weights(modelopt()), (Floats{4, -48}));
  EXPECT_EQ(first_two_weights(compressed_tensors()), (Floats{0.25, -3}));
  EXPECT_EQ(first_two_weights({{"m.weight", {"F16", {1, 16}, halves}}}), (Floats{1, -2}));
  EXPECT_EQ(first_two_weights({{"m.weight", {"BF16", {1, 16}, halves}}}), (Floats{0x1p-7, -2}));
  EXPECT_EQ(first_two_weights({{"m.weight", f32({1, 16}, {3, 5})}}), (Floats{3, 5}));
}

TEST(Checkpoint, WidensFp8UnderEachKindOfScale) {
  using Floats = std::vector<float>;
  EXPECT_EQ(first_two_weights(fp8()), (Floats{6, -1344}));
  EXPECT_EQ(first_two_weights(with(fp8(), "m.weight_scale_inv", {"F8_E8M0", {1, 1}, "~"})),
            (Floats{1, -224}));

  const Folder folder;
  put(folder / "config.json", R"({"quantization_config": {"weight_block_size": [2, 2]}})");
  const Blob ones = {"F8_E4M3", {3, 3}, std::string(9, '8')};
  put_tensors(folder / "model.safetensors",
              {{"block.weight", ones},
               {"block.weight_scale_inv", f32({2, 2}, {1, 2, 3, 1.001F})},
               {"row.weight", ones},
               {"row.weight_scale", f32({3, 1}, {1, 2, 3})},
               {"whole.weight", ones},
               {"whole.weight_scale", f32({}, {5})}});
  const auto values = [&](const char* module, Encoding encoding) {
    return decode_matrix(Checkpoint(folder, encoding).matrix(module, {3, 3}));
  };
  EXPECT_EQ(values("block", Encoding::f32), (Floats{1, 1, 2, 1, 1, 2, 3, 3, 1.001F}));
  EXPECT_EQ(values("block", Encoding::bf16), (Floats{1, 1, 2, 1, 1, 2, 3, 3, 1}));
  EXPECT_EQ(values("row", Encoding::bf16), (Floats{1, 1, 1, 2, 2, 2, 3, 3, 3}));
  EXPECT_EQ(values("whole", Encoding::bf16), Floats(9, 5));
}

TEST(Checkpoint, NamesTheTensorAtFault) {
  const std::vector<std::pair<Blobs, std::string>> faults = {
      {{{"n.weight", f32({1, 16})}}, "m.weight is missing"},
      {{{"m.weight", f32({16, 1})}},
       "m.weight is F32 [16, 1], but config.json implies F32 [1, 16]"},
      {{{"m.weight", {"F8_E5M2", {1, 16}}}},
       "m.weight is F8_E5M2 [1, 16], an encoding that is not"},
      {without(fp8(), "m.weight_scale_inv"), "m.weight_scale_inv is missing"},
      {with(fp8(), "m.weight_scale_inv", f32({1, 2})), "blocks of 128 by 128 imply F32 [1, 1]"},
      {with(fp8(), "m.weight_scale_inv", f32({1, 1}, {NAN})), "not a valid scale"},
      {{{"m.qweight", {"I32", {2, 1}}}}, "GPTQ and AWQ"},
      {without(modelopt(), "m.weight_scale"), "m.weight_scale is missing"},
      {without(modelopt(), "m.weight_scale_2"), "m.weight_scale_2 is missing"},
      {without(compressed_tensors(), "m.weight_global_scale"), "m.weight_global_scale is missing"},
      {with(modelopt(), "m.weight", {"U8", {1, 16}}), "m.weight is U8 [1, 16], but"},
      {with(modelopt(), "m.weight_scale", {"U8", {1, 1}}), "m.weight_scale is U8"},
      {with(modelopt(), "m.weight_scale", {"F8_E4M3", {1, 1}, "\x7F"}), "NaN scale in row 0"},
      {with(modelopt(), "m.weight_scale", {"F8_E4M3", {1, 1}, "\xFF"}), "NaN scale in row 0"},
      {with(modelopt(), "m.weight_scale", {"F8_E4M3", {1, 1}, "\xC0"}), "negative scale"},
      {with(modelopt(), "m.weight_scale_2", f32({2})), "m.weight_scale_2 is F32 [2], not one"},
      {with(modelopt(), "m.weight_scale_2", f32({}, {-1})), "not a valid scale"},
      {with(compressed_tensors(), "m.weight_global_scale", f32({1}, {0})), "not a valid scale"},
      {with(compressed_tensors(), "m.weight_packed", {"I32", {1, 2}}), "not supported"},
      {with(compressed_tensors(), "m.weight", f32({1, 16})), "a layer has one weight"}};
  for (const auto& fault : faults) {
    EXPECT_ERROR(first_two_weights(fault.first), fault.second);
  }
}

TEST(Checkpoint, ReadsVectorsAndStackedExperts) {
  const Folder folder;
  put_tensors(folder / "model.safetensors",
              {{"v", f32({2}, {7.01F, 7.02F})},
               {"damaged", f32({2}, {7, std::numeric_limits<float>::quiet_NaN()})},
               {"mlp.experts.gate_up_proj", f32({2, 2, 1}, {1, 2, 3, 4})},
               {"mlp.experts.down_proj", f32({2, 1, 1}, {5, 6})}});
  const Checkpoint checkpoint(folder);
  EXPECT_EQ(checkpoint.vector("v", 2), (std::vector{7.01F, 7.02F}));
  EXPECT_ERROR(checkpoint.vector("v", 3), "v is F32 [2], but");
  EXPECT_ERROR(checkpoint.vector("damaged", 2), "damaged is F32 [2] and holds a NaN");
  EXPECT_EQ(decode_matrix(checkpoint.matrix("mlp.experts.1.gate_proj", {1, 1}))[0], 3);
  EXPECT_EQ(decode_matrix(checkpoint.matrix("mlp.experts.0.up_proj", {1, 1}))[0], 2);
  EXPECT_EQ(decode_matrix(checkpoint.matrix("mlp.experts.1.down_proj", {1, 1}))[0], 6);
}

TEST(Checkpoint, FollowsTheLinksOfAHubCache) {
  const Folder cache;
  const fs::path snapshot = cache / "snapshots" / "main";
  put_tensors(cache / "blobs" / "1", {{"a", f32({1}, {9})}});
  put(snapshot / kIndex, R"({"weight_map": {"a": "one"}})");
  fs::create_symlink("../../blobs/1", snapshot / "one");
  EXPECT_EQ(Checkpoint(snapshot).vector("a", 1)[0], 9);
  fs::remove(cache / "blobs" / "1");
  EXPECT_ERROR(Checkpoint{snapshot}, "one is a link to a file that is gone");
}

TEST(Checkpoint, NamesWhatIsWrongWithAFolder) {
  const Folder folder;
  EXPECT_ERROR(Checkpoint(folder / "absent"), "absent is not a folder");
  EXPECT_ERROR(Checkpoint{folder}, "has neither model.safetensors nor");
  put(folder / "pytorch_model.bin", "x");
  EXPECT_ERROR(Checkpoint{folder}, "only safetensors");
  put(folder / "consolidated.00.pth", "x");
  EXPECT_ERROR(Checkpoint{folder}, "holds consolidated.00.pth, and nybble reads only");
  put(folder / "model-00001-of-00002.safetensors", "x");
  EXPECT_ERROR(Checkpoint{folder}, "but has model-00001-of-00002.safetensors: download the index");

  put_tensors(folder / "one", {{"a", f32({1})}});
  put_tensors(folder / "two", {{"a", f32({1})}, {"b", f32({1})}});
  const std::vector<std::pair<std::string, std::string>> faults = {
      {R"({"a": "one", "b": "two"})", "a is stored twice"},
      {R"({"a": "one", "c": "one"})", "one lacks c"},
      {R"({"a": "one", "b": "three"})", "three is missing"},
      {R"({"a": "../one"})", "outside the model's folder"},
      {str(R"({"a": )", folder / "one", "}"), "outside the model's folder"},
      {R"({"a": 1})", "not a valid index"}};
  for (const auto& [places, message] : faults) {
    put(folder / kIndex, str(R"({"weight_map": )", places, "}"));
    EXPECT_ERROR(Checkpoint{folder}, message);
  }
}

}  // namespace
}  // namespace nybble::scratch
