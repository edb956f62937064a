#pragma once

// How SGLang and vLLM name a checkpoint's layers, and read its ignore list.

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "format/checkpoint.h"

namespace nybble {

enum class ServingEngine : uint8_t { sglang, vllm };

constexpr ServingEngine kServingEngines[] = {ServingEngine::sglang, ServingEngine::vllm};

std::string_view engine_name(ServingEngine engine);

/// The product that engines compute in place of this layer's, which may be its own. Layers that are
/// fused need one global scale.
std::string fused_name(const std::string& module);

/// The module that an engine builds for this layer: a fused one, or one for all of a layer's routed
/// experts. Its layers need one encoding.
std::string engine_module(const std::string& module, ServingEngine engine);

/// Whether the engine builds this layer unquantized, whatever the config says.
bool is_never_quantized(const std::string& module, ServingEngine engine);

/// An ignore list, or a list of targets, in ModelOpt's or compressed-tensors' format.
class PatternList {
 public:
  PatternList(std::vector<std::string> patterns, Packing format);

  /// The pattern that covers a checkpoint's layer as the format's own library reads it.
  std::optional<std::string> meant_for(const std::string& module) const;

  /// The pattern by which the engine leaves that layer unquantized.
  std::optional<std::string> ignores(const std::string& module, ServingEngine engine) const;

  /// Regular expressions that could not be read. They match nothing.
  const std::vector<std::string>& unreadable() const { return unreadable_; }

 private:
  struct Regexes;

  bool matches_regex(size_t index, const std::string& name) const;

  std::vector<std::string> patterns_;
  Packing format_;
  std::shared_ptr<const Regexes> regexes_;
  std::vector<std::string> unreadable_;
};

/// Patterns that both engines read as covering the `plain` layers and none of the `quantized`.
std::vector<std::string> ignore_patterns(const std::set<std::string>& plain,
                                         const std::set<std::string>& quantized, Packing format);

}  // namespace nybble
