// Fuzz targets for the parsers. Each may refuse its input with an Error; any other exception, a
// broken promise or a sanitizer's report is a finding. NYBBLE_FUZZ_TARGET names the one to run.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

#include "compress/quantization_config.h"
#include "core/error.h"
#include "core/json_limits.h"
#include "format/adapter_file.h"
#include "format/checkpoint.h"
#include "format/json_parser.h"
#include "format/name_pattern.h"
#include "games/game.h"
#include "games/reply.h"
#include "models/config.h"
#include "remote/round.h"
#include "text/loop_guard.h"
#include "text/reply_parser.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostDataBytes = 1 << 16;
constexpr const char* kModule = "model.layers.0.mlp.experts.1.up_proj";

void promise(bool kept, const char* what) {
  if (!kept) {
    throw std::logic_error(what);
  }
}

/// The folder for this input's files. scripts/fuzz gives each run a temporary folder of its own.
fs::path folder() {
  static const fs::path path = fs::temp_directory_path() / "nybble-fuzz";
  return path;
}

void put(const std::string& name, std::string_view bytes) {
  std::ofstream(folder() / name, std::ios::binary) << bytes;
}

std::string take_line(std::string_view& text) {
  const size_t end = std::min(text.find('\n'), text.size());
  std::string line(text.substr(0, end));
  text.remove_prefix(std::min(end + 1, text.size()));
  return line;
}

/// A sound file from lines of "NAME TYPE EXTENT...", so that what lies behind its reader is
/// reached.
void put_tensors(const std::string& name, std::string_view lines) {
  std::vector<TensorHeader> tensors;
  while (!lines.empty()) {
    std::istringstream words(take_line(lines));
    TensorHeader& tensor = tensors.emplace_back();
    words >> tensor.name >> tensor.dtype;
    std::erase_if(tensor.name, [](unsigned char byte) { return byte > 127; });
    for (int64_t extent = 0; words >> extent;) {
      tensor.shape.push_back(extent);
    }
  }
  SafetensorsWriter writer(folder() / name, tensors, {}, Durability::cached);
  require(writer.remaining_bytes() <= kMostDataBytes, "too large to try");
  const std::string data(writer.remaining_bytes(), '\x38');
  writer.append(data.data(), std::ssize(data));
  writer.commit();
}

void fuzz_json(std::string_view text) {
  if (measure_json(text).depth > kDeepestJson) {
    parse_json(text, "json");
    return;
  }
  const Json theirs = Json::parse(text, nullptr, false);
  try {
    promise(parse_json(text, "json") == theirs, "the value is nlohmann's");
  } catch (const Error&) {
    promise(theirs.is_discarded(), "what nlohmann reads is read");
  }
}

/// A header's line and then the data; or, after an empty line, the whole file.
void fuzz_safetensors(std::string_view text) {
  std::string start = take_line(text);
  if (const uint64_t length = start.size(); length > 0) {
    start.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
  }
  put("file", start.append(text));
  const SafetensorsFile file(folder() / "file");
  for (const auto& [name, tensor] : file.tensors()) {
    // The sanitizer does not watch mapped files.
    const int64_t offset = tensor.data - tensor.file->data();
    promise(offset >= 0 && offset + tensor.bytes() <= tensor.file->size(), "it lies in its file");
    if (tensor.float_encoding()) {
      promise(std::ssize(tensor.floats()) == tensor.size(), "it has its shape's values");
    }
  }
}

/// The index's line, the config's, and the tensors of the file "a".
void fuzz_checkpoint(std::string_view text) {
  put("model.safetensors.index.json", take_line(text));
  put("config.json", take_line(text));
  put_tensors("a", text);
  const Checkpoint checkpoint(folder());
  for (const std::string& file : checkpoint.files()) {
    promise(fs::equivalent(folder() / file, folder() / "a"), "no other file is opened");
  }
  checkpoint.input_scale(kModule);
  checkpoint.matrix(kModule, {4, 32});
}

void fuzz_model_config(std::string_view text) {
  put("config.json", text);
  const ModelConfig config = read_model_config(folder());
  promise(std::ssize(config.mixture.layers) == config.layers, "each layer is dense or not");
  const auto is_finite = [](float value) { return std::isfinite(value); };
  const std::vector<float>& turns = config.rope.frequencies;
  promise(std::all_of(turns.begin(), turns.end(), is_finite) && is_finite(config.rope.magnitude),
          "rotations are finite");
  for (const float factor : {config.softmax_scale, config.norm_epsilon, config.logit_scale,
                             config.attention_output_scale, config.mixture.rule.scale}) {
    promise(is_finite(factor), "factors are finite");
  }
}

/// The line of config.json, and then hf_quant_config.json.
void fuzz_quantization_config(std::string_view text) {
  put("config.json", take_line(text));
  if (!text.empty()) {
    put("hf_quant_config.json", text);
  }
  const QuantizationConfig config(folder());
  for (const char* module : {kModule, "lm_head", "model.layers.1.self_attn.q_a_proj"}) {
    config.meant_for(module);
    for (const ServingEngine engine : kServingEngines) {
      config.expected(module, engine);
    }
  }
}

/// The config's line, and the tensors.
void fuzz_adapter(std::string_view text) {
  put("adapter_config.json", take_line(text));
  put_tensors("adapter_model.safetensors", text);
  const AdapterFile adapter(folder());
  const std::vector<LoraEntry>& entries = adapter.entries();
  for (const size_t index : {size_t{0}, entries.size() - 1}) {
    const LoraEntry& entry = entries[index];
    promise(std::isfinite(entry.scale), "the scale is finite");
    promise(std::ssize(adapter.read(index).b) == entry.shape.rows * entry.rank, "B has its shape");
  }
}

void fuzz_pattern(std::string_view text) {
  const NamePattern pattern(take_line(text));
  promise(!pattern.matches(text) || pattern.matches_start(text), "the whole is also a start");
}

/// A line whose letters choose the moves, and the level.
void fuzz_level(std::string_view text) {
  using platformer::kMoves;
  const std::string moves = take_line(text);
  const auto level = platformer::Level::parse(text);
  promise(platformer::Level::parse(level.text()).text() == level.text(), "its text gives it again");
  platformer::Game game(level, 1);
  for (size_t turn = 0; turn < moves.size() && !game.over(); ++turn) {
    game.step(platformer::spell(kMoves[static_cast<unsigned char>(moves[turn]) % kMoves.size()]));
  }
  promise(std::isfinite(game.reward()), "the reward is finite");
}

void check_reply(const ReplyOptions& options, std::string_view text, size_t piece) {
  const Reply whole = ReplyParser(options).finish(text);
  ReplyParser parser(options);
  Reply joined;
  for (size_t at = 0; at <= text.size(); at += piece) {
    const std::string_view next = text.substr(at, piece);
    const Reply part = next.size() < piece ? parser.finish(next) : parser.feed(next);
    joined.reasoning += part.reasoning;
    joined.content += part.content;
    joined.calls.insert(joined.calls.end(), part.calls.begin(), part.calls.end());
  }
  promise(joined == whole, "the pieces add up to the whole");
  for (const ToolCall& call : whole.calls) {
    promise(options.tools.declares(call.name), "the tool is declared");
    promise(nlohmann::json::parse(call.arguments).is_object(), "the arguments are an object");
  }
}

/// The tools' line, and the reply.
void fuzz_reply(std::string_view text) {
  const Tools tools(take_line(text));
  for (const CallFormat format : {CallFormat::kGlm, CallFormat::kQwen, CallFormat::kQwenCoder}) {
    check_reply({true, text.size() % 2 == 0, format, tools}, text, 1 + text.size() % 7);
  }
  LoopGuard().feed(text);
  platformer::parse_reply(text);
}

void fuzz_rollout(std::string_view text) {
  constexpr int64_t kVocabulary = 100;
  Request request;
  request.prompt = {1, 2};
  request.max_tokens = 3;
  Round round({request}, kVocabulary);
  round.receive({.requests = {0}}, text);
  for (const Token token : round.completions().front().tokens) {
    promise(token >= 0 && token < kVocabulary, "each token is in the vocabulary");
  }
}

using Target = void (*)(std::string_view);

Target chosen_target() {
  const std::map<std::string, Target> targets = {{"adapter", fuzz_adapter},
                                                 {"checkpoint", fuzz_checkpoint},
                                                 {"json", fuzz_json},
                                                 {"level", fuzz_level},
                                                 {"model_config", fuzz_model_config},
                                                 {"pattern", fuzz_pattern},
                                                 {"quantization_config", fuzz_quantization_config},
                                                 {"reply", fuzz_reply},
                                                 {"rollout", fuzz_rollout},
                                                 {"safetensors", fuzz_safetensors}};
  const char* name = std::getenv("NYBBLE_FUZZ_TARGET");
  require(name != nullptr && targets.contains(name), "NYBBLE_FUZZ_TARGET must name a target");
  fs::create_directories(folder());
  return targets.at(name);
}

}  // namespace
}  // namespace nybble

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const nybble::Target target = nybble::chosen_target();
  for (const auto& entry : std::filesystem::directory_iterator(nybble::folder())) {
    std::filesystem::remove(entry.path());
  }
  try {
    target({reinterpret_cast<const char*>(data), size});
  } catch (const nybble::Error& error) {
    nybble::promise(*error.what() != '\0', "a refusal gives its cause");
  }
  return 0;
}
