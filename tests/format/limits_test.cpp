// The limits that docs/reference/limits.md states for files.
#include "format/limits.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/json_limits.h"
#include "format/adapter_file.h"
#include "format/json_parser.h"
#include "format/name_pattern.h"
#include "format/scratch.h"
#include "format/settings.h"
#include "format/shards.h"
#include "growth.h"

namespace nybble::scratch {
namespace {

constexpr const char* kIndex = "model.safetensors.index.json";

std::string nested(size_t depth) {
  return std::string(depth, '[') + std::string(depth, ']');
}

/// "0": VALUE, "1": VALUE and so on, with the number in place of any @ in the value.
std::string members(int64_t count, const std::string& value) {
  std::string text;
  const size_t mark = value.find('@');
  for (int64_t index = 0; index < count; ++index) {
    const std::string number = std::to_string(index);
    text.append(index == 0 ? "\"" : ",\"").append(number).append("\":");
    text += mark == std::string::npos ? value : std::string(value).replace(mark, 1, number);
  }
  return text;
}

void put_header(const fs::path& file, const std::string& header) {
  put(file, bytes_of(std::vector<uint64_t>{header.size()}) + header);
}

std::string empty_tensor(const std::string& shape = "[0]", const std::string& offsets = "[0,0]") {
  return str(R"({"dtype":"U8","shape":)", shape, R"(,"data_offsets":)", offsets, "}");
}

TEST(JsonLimits, Nesting) {
  const Folder folder;
  put(folder / "f", nested(kDeepestJson));
  EXPECT_TRUE(read_json(folder / "f").is_array());
  put(folder / "f", str(R"({"a":)", nested(100'000), R"(,"b":1})"));
  EXPECT_ERROR(read_json(folder / "f"), "is nested 100001 levels deep, and the limit is 128");
  EXPECT_ERROR(parse_json(nested(kDeepestJson + 1), "it"), "nested more than 128 levels");
  EXPECT_EQ(measure_json(R"(["\"[[,", "\\", {"a": 1}])").depth, 2);
}

TEST(JsonLimits, SizeAndValues) {
  const Folder folder;
  put(folder / "f", "[" + std::string(kMostJsonValues, ','));
  EXPECT_ERROR(read_json(folder / "f"), "values, and the limit is 8388608");
  put(folder / "f", "[");
  fs::resize_file(folder / "f", kMostJsonBytes + 1);
  EXPECT_ERROR(read_json(folder / "f"), "has 536870913 bytes, and the limit is 536870912");
}

TEST(JsonLimits, AnErrorQuotesLittle) {
  const std::string message = error_of([] { parse_json('"' + std::string(100'000, 'a'), "f"); });
  EXPECT_LT(message.size(), 400);
  EXPECT_TRUE(message.starts_with("f: parse error at line 1, column 100002")) << message;
}

TEST(JsonLimits, TheParserAgreesWithTheLibrarys) {
  for (const int64_t count : {2, 50}) {
    const std::string text = str(R"({"z":[1,-2,3.5,null,true,"\u00e9",{},[]],)",
                                 members(count, R"({"k":[@]})"), R"(,"1":"again"})");
    EXPECT_EQ(parse_json(text, "f").dump(), Json::parse(text).dump());
  }
}

TEST(JsonLimits, ManyKeysTakeLinearTime) {
  const Folder folder;
  expect_linear(4000, [&](int64_t count) {
    const fs::path file = folder / std::to_string(count);
    put(file, str(R"({"ranks":{)", members(count, "2"), "}}"));
    return [=] {
      const Settings ranks = Settings(file).object("ranks");
      int64_t sum = 0;
      for (const std::string& key : ranks.keys()) {
        sum += ranks.integer(key, 0);
      }
      EXPECT_EQ(sum, 2 * count);
    };
  });
}

TEST(HeaderLimits, EachIsNamed) {
  const Folder folder;
  std::string many_dimensions = "[0";
  for (int dimension = 0; dimension < kMostDimensions; ++dimension) {
    many_dimensions += ",1";
  }
  const std::string name(kLongestTensorName, 'a');
  for (const auto& [entry, message] : std::vector<std::pair<std::string, std::string>>{
           {str('"', name, "\":", empty_tensor()), "(no error)"},
           {str('"', name, "a\":", empty_tensor()), "has 1025 bytes, and the limit is 1024"},
           {"\"a\":" + empty_tensor(many_dimensions + "]"), "65 dimensions, and the limit is 64"},
           {"\"a\":" + empty_tensor("[1e300]"), "shape of a is not a list of whole numbers"},
           {"\"a\":" + empty_tensor("[0]", "[0,0.5]"), "place of a is not a list of whole numbers"},
           {"\"a\":" + empty_tensor("[0]", "[0,0,0]"), "a needs two data_offsets"},
           {str(R"("a":{"x":)", nested(100'000), R"(,"y":1})"), "and the limit is 128"}}) {
    put_header(folder / "f", "{" + entry + "}");
    EXPECT_ERROR(SafetensorsFile(folder / "f"), message);
  }
  put(folder / "f", bytes_of(std::vector<int64_t>{kMostHeaderBytes + 1}) + "{}");
  EXPECT_ERROR(SafetensorsFile(folder / "f"), "100000001 bytes, and the limit is 100000000");
}

TEST(HeaderLimits, TensorsAndMetadataTakeLinearTime) {
  const Folder folder;
  expect_linear(2000, [&](int64_t count) {
    const fs::path model = folder / std::to_string(count);
    put_header(model / "a", str(R"({"__metadata__":{)", members(count, "\"\""), "},",
                                members(count, empty_tensor()), "}"));
    put(model / kIndex, str(R"({"weight_map":{)", members(count, "\"a\""), "}}"));
    return [=] { EXPECT_EQ(std::ssize(Checkpoint(model).tensors()), count); };
  });
}

TEST(HeaderLimits, StackedExpertsCountOneByOne) {
  const Folder folder;
  put_tensors(folder / "model.safetensors",
              {{"m.experts.down_proj", {"F16", {kMostTensors + 1, 1, 1}}}});
  EXPECT_ERROR(Checkpoint{folder}, "past the limit of 4194304 tensors");
}

TEST(ShardLimits, TheirNumberIsBounded) {
  const Folder folder;
  put(folder / kIndex, str(R"({"weight_map":{)", members(kMostShards + 1, "\"@\""), "}}"));
  EXPECT_ERROR(list_shards(folder), "more files than the limit of 16384");
  const std::vector<std::vector<TensorHeader>> modules(kMostShards + 1, {{"a", "U8", {1}}});
  EXPECT_ERROR(ShardWriter(folder / "out", modules, {.shard_bytes = 1}), "make the shards larger");
}

TEST(ShardLimits, NoNameLeavesTheFolder) {
  const Folder folder;
  put_tensors(folder / "outside", {{"a", f32({1})}});
  fs::create_directories(folder / "model" / "inner");
  for (const std::string& name :
       {str("../outside"), str("inner/../../outside"), str("./../outside"),
        (folder / "outside").string(), str("..\\u0000"), str("")}) {
    put(folder / "model" / kIndex, str(R"({"weight_map":{"a":")", name, "\"}}"));
    EXPECT_ERROR(list_shards(folder / "model"), "outside the model's folder");
  }
}

std::string adapter_error(const std::string& settings, const std::string& module, const Blob& a,
                          const Blob& b) {
  const Folder folder;
  put(folder / "adapter_config.json", str(R"({"peft_type":"LORA","r":1)", settings, "}"));
  put_tensors(folder / "adapter_model.safetensors",
              {{module + ".lora_A.weight", a}, {module + ".lora_B.weight", b}});
  return error_of([&] { AdapterFile{folder}; });
}

TEST(AdapterLimits, EachIsNamed) {
  using testing::HasSubstr;
  const int64_t experts = kMostAdaptedLayers + 1;
  const std::string stacks = R"(,"target_parameters":["experts.down_proj"])";
  EXPECT_THAT(adapter_error("", "m.experts.w1", f32({experts, 1, 1}), f32({1, 1, 1})),
              HasSubstr("more layers than the limit of 1048576"));
  EXPECT_THAT(adapter_error(stacks, "m.experts", f32({experts, 1}), f32({1, experts})),
              HasSubstr("more layers than the limit of 1048576"));
  EXPECT_THAT(adapter_error(stacks, "m.experts", f32({1, 0}), f32({1, 1})),
              HasSubstr("not [rank, in] and [out, rank]"));

  std::string patterns = R"(,"rank_pattern":{"^":1)";
  for (int index = 0; index < 1024; ++index) {
    patterns += str(R"(,"^)", index, R"(":1)");
  }
  EXPECT_THAT(adapter_error(patterns + "}", "q", f32({1, 1}), f32({1, 1})),
              HasSubstr("the limit is 1024 keys"));
}

TEST(NamePattern, MatchesAsPythonDoes) {
  const NamePattern pattern(R"(^(?!.*gate$)model\.layers\.(1|[2-9]{1,2})\.\w+)");
  EXPECT_TRUE(pattern.matches("model.layers.22.mlp"));
  EXPECT_FALSE(pattern.matches("model.layers.22.mlp.up_proj"));
  EXPECT_TRUE(pattern.matches_start("model.layers.22.mlp.up_proj"));
  EXPECT_FALSE(pattern.matches_start("model.layers.22.mlp.gate"));
  EXPECT_FALSE(NamePattern("layers").matches_start("model.layers"));
}

TEST(NamePattern, RefusesWhatWouldHangOrOverflowTheStack) {
  const std::string name = "model.layers.10.mlp.experts.100.down_proj";
  EXPECT_ERROR(NamePattern("(.*)*(.*)*!").matches(name), "(.*)*(.*)*! takes too long to match");
  EXPECT_ERROR(NamePattern("(|){60}!").matches_start(name), "takes too long");
  EXPECT_ERROR(NamePattern(".*").matches(std::string(1'000'000, 'a')), "takes too long");
  EXPECT_ERROR(NamePattern(std::string(100'000, 'a')), "is too long");
  EXPECT_ERROR(NamePattern(std::string(2000, '(')), "is too long");
  EXPECT_ERROR(NamePattern("((|){200}){200}"), "is too long");
  EXPECT_ERROR(NamePattern("(a)\\18446744073709551617"), "a number that is too large");
  EXPECT_ERROR(NamePattern("("), "cannot be read");
}

}  // namespace
}  // namespace nybble::scratch
