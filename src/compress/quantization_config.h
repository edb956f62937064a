#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "compress/engine_rules.h"

namespace nybble {

class Settings;

/// How an engine builds a layer.
struct Expectation {
  Packing packing = Packing::plain;
  std::string ignored_by;  ///< the pattern that makes it plain, if one does
};

/// What a folder's config.json and hf_quant_config.json say of its layers' encodings.
class QuantizationConfig {
 public:
  explicit QuantizationConfig(const std::filesystem::path& folder);

  /// False for schemes whose rules are not modelled here, such as FP8's or ModelOpt's mixed ones.
  bool is_understood() const { return understood_; }
  Packing format() const { return format_; }

  /// What is wrong with the settings themselves.
  const std::vector<std::string>& faults() const { return faults_; }

  Expectation expected(const std::string& module, ServingEngine engine) const;

  /// The encoding that the format's own library would give the layer.
  Packing meant_for(const std::string& module) const;

  bool quantizes_inputs(const std::string& module) const;

 private:
  /// Layers that share a scheme.
  struct Group {
    PatternList targets;
    bool every_linear = true;
    Packing packing = Packing::plain;
    bool quantizes_inputs = true;
  };

  void read_modelopt(const Settings& settings, const std::filesystem::path& summary_file);
  void read_compressed_tensors(const Settings& settings);
  const Group* group_of(const std::string& module) const;

  Packing format_ = Packing::plain;
  bool understood_ = true;
  std::vector<Group> groups_;
  std::optional<PatternList> ignored_;
  std::vector<std::string> faults_;
};

}  // namespace nybble
