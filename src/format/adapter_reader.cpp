#include <algorithm>
#include <cctype>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <tuple>

#include "core/error.h"
#include "format/adapter_file.h"
#include "format/codecs.h"
#include "format/compare.h"
#include "format/limits.h"
#include "format/name_pattern.h"
#include "format/settings.h"

namespace nybble {
namespace {

constexpr std::string_view kPrefix = "base_model.model.";
constexpr std::string_view kSuffixA = ".lora_A.weight";
constexpr std::string_view kSuffixB = ".lora_B.weight";
constexpr std::string_view kWrapped = ".base_layer";
constexpr size_t kMostExpressions = 1024;  // each is tried on every layer

std::string without_suffix(const std::string& name, std::string_view suffix) {
  return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : name;
}

/// Whether `tail` is `name`, or its last parts.
bool ends_in(const std::string& name, const std::string& tail) {
  return name.ends_with(tail) &&
         (name.size() == tail.size() || name[name.size() - tail.size() - 1] == '.');
}

/// A setting, and its exceptions: regular expressions for a module's last parts, of which the first
/// that matches holds. Plain names, of which there may be one for each expert, are looked up.
class ByModule {
 public:
  ByModule(double usual, const Settings& exceptions) {
    const auto is_plain = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || letter == '_' || letter == '.';
    };
    for (const std::string& key : exceptions.keys()) {
      if (std::ranges::all_of(key, is_plain)) {
        names_[key] = values_.size();
      } else {
        // C++ would take Python's anchors for letters.
        exceptions.check(
            key.find("\\A") == std::string::npos && key.find("\\Z") == std::string::npos, key,
            "write ^ and $ for \\A and \\Z");
        exceptions.check(expressions_.size() < kMostExpressions, key, "the limit is ",
                         kMostExpressions, " keys that are regular expressions");
        try {
          expressions_.emplace(values_.size(), str("(.*\\.)?(", key, ")"));
        } catch (const Error& error) {
          exceptions.check(false, key, "the key is not a regular expression that nybble can use: ",
                           error.what());
        }
      }
      values_.push_back(exceptions.number(key, usual));
    }
    values_.push_back(usual);
  }

  double of(const std::string& module) const {
    size_t first = values_.size() - 1;
    size_t begin = 0;
    do {
      if (const auto found = names_.find(module.substr(begin)); found != names_.end()) {
        first = std::min(first, found->second);
      }
      begin = module.find('.', begin) + 1;
    } while (begin != 0);
    for (const auto& [place, expression] : expressions_) {
      if (place < first && expression.matches(module)) {
        first = place;
      }
    }
    return values_[first];
  }

 private:
  std::vector<double> values_;  ///< the exceptions' in order, and last the usual one
  std::map<std::string, size_t> names_;
  std::map<size_t, NamePattern> expressions_;
};

/// PEFT turns a variant on with a `use_NAME` or a `NAME_config`, so those that it adds later count.
bool names_variant(const std::string& key) {
  static const std::set<std::string> variants = {"modules_to_save",   "lora_bias",
                                                 "fan_in_fan_out",    "trainable_token_indices",
                                                 "layer_replication", "alora_invocation_tokens"};
  // These steer the initialization or the training, and leave plain factors.
  static const std::set<std::string> harmless = {
      "use_rslora",     "eva_config",    "loftq_config",    "corda_config",  "astra_config",
      "lora_ga_config", "velora_config", "megatron_config", "runtime_config"};
  return variants.contains(key) ||
         ((key.starts_with("use_") || key.ends_with("_config")) && !harmless.contains(key));
}

void refuse_variants(const Settings& config) {
  config.check(config.text("peft_type", "") == "LORA", "peft_type", "nybble reads only LORA");
  config.check(config.text("bias", "none") == "none", "bias", "trained biases are not supported");
  for (const std::string& key : config.keys()) {
    config.check(!names_variant(key) || !config.is_set(key), key,
                 "nybble reads only plain LoRA and rsLoRA");
  }
  if (config.is_text("init_lora_weights")) {
    static const std::set<std::string> leave_base = {"gaussian", "eva",  "orthogonal", "mica",
                                                     "nora",     "true", "false"};
    std::string method = config.text("init_lora_weights", "");
    std::ranges::transform(method, method.begin(),
                           [](unsigned char letter) { return std::tolower(letter); });
    config.check(leave_base.contains(method), "init_lora_weights",
                 "that method changes the base weights, or is unknown; save the adapter as plain "
                 "LoRA with PEFT's path_initial_model_for_weight_conversion");
  }
}

/// Up to 0.19.0, PEFT took a stack of experts for [experts, in, out], so its factors multiply to
/// each expert's transpose. Releases that record no version could not adapt these models' stacks.
bool transposes_stacks(const Settings& config) {
  const std::string version = config.text("peft_version", "");
  return version.starts_with("0.18.") || version.starts_with("0.19.0");
}

/// A copy of a stack's factors in PEFT's present order, from A [experts * rank, out] and
/// B [in, rank * experts].
std::pair<HostMatrix, HostMatrix> transposed_stack(const HostMatrix& a, const HostMatrix& b,
                                                   int64_t rank) {
  struct Copy {
    std::shared_ptr<const void> file;
    LoraValues values;
  };
  const LoraValues old = {.a = decode_matrix(a), .b = decode_matrix(b)};
  const auto copy = std::make_shared<Copy>(Copy{a.owner, {.a = old.b, .b = old.a}});
  const int64_t width = a.shape.rows;
  const int64_t in = b.shape.rows;
  const int64_t out = a.shape.cols;
  for (int64_t row = 0; row < width; ++row) {
    const int64_t column = row % rank * (width / rank) + row / rank;
    for (int64_t i = 0; i < in; ++i) {
      copy->values.a[row * in + i] = old.b[i * width + column];
    }
    for (int64_t i = 0; i < out; ++i) {
      copy->values.b[i * width + column] = old.a[row * out + i];
    }
  }
  // Like every source's owner, it points at the mapped file.
  const std::shared_ptr<const void> owner(copy, copy->file.get());
  const auto matrix = [&](Shape shape, const std::vector<float>& values) {
    return HostMatrix{
        .shape = shape, .data = reinterpret_cast<const std::byte*>(values.data()), .owner = owner};
  };
  return {matrix({width, in}, copy->values.a), matrix({out, width}, copy->values.b)};
}

/// The module of which a tensor is a whole copy, as PEFT saves of the embedding and the head.
std::optional<std::string> copied_module(const std::string& name) {
  if (name.ends_with(".base_layer.weight") || name == "lm_head.weight" ||
      name == "model.embed_tokens.weight") {
    return without_suffix(without_suffix(name, ".weight"), kWrapped);
  }
  return std::nullopt;
}

/// Whether `copy` has the values of the model's `module`, or of the embedding that it is tied to.
bool repeats_base(const StoredTensor& copy, const std::string& module, const Checkpoint& base) {
  const bool tied = module == "lm_head" && base.find("lm_head.weight") == nullptr &&
                    base.find("lm_head.weight_packed") == nullptr;
  const HostMatrix theirs = copy.as_matrix();
  // The copy has the type that the model was loaded in, which may have rounded it.
  return is_rounded_copy(theirs, base.matrix(tied ? "model.embed_tokens" : module, theirs.shape));
}

/// A few bytes of a stack can stand for an expert, whose entry takes hundreds.
void require_room(size_t entries, int64_t more, const std::string& file) {
  require(more <= kMostAdaptedLayers - static_cast<int64_t>(entries), file,
          " adapts more layers than the limit of ", kMostAdaptedLayers);
}

/// Takes a factor out of resident memory. Releasing the whole file would cost its size each time.
void release(const HostMatrix& factor) {
  const auto* file = static_cast<const MappedFile*>(factor.owner.get());
  const bool mapped = std::less_equal()(file->data(), factor.data) &&
                      std::less()(factor.data, file->data() + file->size());
  if (mapped) {
    file->release(factor.data, factor.shape.size() * (factor.encoding == Encoding::f32 ? 4 : 2));
  }
}

std::filesystem::path weights_file(const std::filesystem::path& folder) {
  std::filesystem::path file = folder / "adapter_model.safetensors";
  require(is_present(file) || !is_present(folder / "adapter_model.bin"), folder.string(),
          " holds adapter_model.bin, and nybble reads only safetensors");
  return file;
}

}  // namespace

/// What adapter_config.json says of each module.
class AdapterFile::Rules {
 public:
  Rules(const Settings& config, std::string file)
      : file_(std::move(file)),
        ranks_(static_cast<double>(config.integer("r", 8)), config.object("rank_pattern")),
        alphas_(config.number("lora_alpha", 8), config.object("alpha_pattern")),
        rank_stabilized_(config.flag("use_rslora", false)),
        transposed_(transposes_stacks(config)),
        parameters_(config.texts("target_parameters")) {}

  const std::string& file() const { return file_; }
  bool has_transposed_stacks() const { return transposed_; }

  int64_t rank(const std::string& module) const {
    const double rank = ranks_.of(module);
    require(rank >= 1 && rank < 1e9, file_, ": rank_pattern gives ", module, " the rank ", rank);
    return static_cast<int64_t>(rank);
  }

  float scale(const std::string& module) const {
    const double rank = ranks_.of(module);
    return static_cast<float>(alphas_.of(module) / (rank_stabilized_ ? std::sqrt(rank) : rank));
  }

  bool targets_parameter(const std::string& name) const {
    return std::ranges::any_of(parameters_,
                               [&](const std::string& target) { return ends_in(name, target); });
  }

 private:
  std::string file_;
  ByModule ranks_;
  ByModule alphas_;
  bool rank_stabilized_;
  bool transposed_;
  std::vector<std::string> parameters_;
};

AdapterFile::AdapterFile(const std::filesystem::path& folder) : AdapterFile(folder, nullptr) {}

AdapterFile::AdapterFile(const std::filesystem::path& folder, const Checkpoint* base)
    : AdapterFile(folder, base, false) {}

AdapterFile AdapterFile::ignoring_copies(const std::filesystem::path& folder) {
  return {folder, nullptr, true};
}

AdapterFile::AdapterFile(const std::filesystem::path& folder, const Checkpoint* base,
                         bool ignores_copies) {
  require(is_present(folder / "adapter_config.json"), folder.string(),
          " is not an adapter: it has no adapter_config.json");
  const Settings config(folder / "adapter_config.json");
  refuse_variants(config);
  const Rules rules(config, weights_file(folder).string());
  const SafetensorsFile file(rules.file());

  for (const auto& [key, tensor] : file.tensors()) {
    const std::string name = key.starts_with(kPrefix) ? key.substr(kPrefix.size()) : key;
    const std::optional<std::string> copied = copied_module(name);
    if (name.ends_with(kSuffixA)) {
      const StoredTensor& b = file.at(without_suffix(key, kSuffixA).append(kSuffixB));
      const std::string module = without_suffix(name, kSuffixA);
      if (tensor.shape.size() == 3 && b.shape.size() == 3) {
        add_cube(module, tensor, b, rules);
        continue;
      }
      if (tensor.shape.size() != 2 || b.shape.size() != 2 || tensor.shape[0] != b.shape[1] ||
          tensor.size() == 0 || b.size() == 0) {
        fail(rules.file(), ": ", key, " is ", tensor.description(), " and its lora_B is ",
             b.description(), ", not [rank, in] and [out, rank]");
      }
      const Source source = {.a = tensor.as_matrix(), .b = b.as_matrix()};
      if (without_suffix(module, kWrapped).ends_with(".experts")) {
        add_stack(module, source, rules);
      } else {
        add_module(module, source, rules);
      }
    } else if (name.ends_with(kSuffixB)) {
      file.at(without_suffix(key, kSuffixB).append(kSuffixA));
    } else if (copied && base != nullptr) {
      require(repeats_base(tensor, *copied, *base), rules.file(), ": ", key,
              " replaces the model's weight with other values, which is not supported");
    } else if (!copied || !ignores_copies) {
      fail(rules.file(), ": ", key, " is not a LoRA factor of a linear layer, so it would be lost");
    }
  }
  require(!entries_.empty(), rules.file(), " holds no LoRA factors");
  std::set<std::string_view> modules;
  for (const LoraEntry& entry : entries_) {
    require(modules.insert(entry.module).second, rules.file(), " adapts ", entry.module, " twice");
  }
  mark_shared(file.metadata());
}

void AdapterFile::mark_shared(const Metadata& metadata) {
  const auto listed = metadata.find(kSharedFactorsKey);
  if (listed == metadata.end()) {
    return;
  }
  std::set<std::string> shared;
  std::istringstream names(listed->second);
  for (std::string name; std::getline(names, name, ',');) {
    shared.insert(name);
  }
  for (LoraEntry& entry : entries_) {
    entry.shared_a = shared.contains(for_any_expert(entry.module) + ".lora_A");
    entry.shared_b = shared.contains(for_any_expert(entry.module) + ".lora_B");
  }
}

void AdapterFile::add_module(const std::string& module, const Source& source, const Rules& rules) {
  const std::string target =
      rules.targets_parameter(module + ".weight") ? module + ".weight" : module;
  const int64_t rank = rules.rank(target);
  require(source.a.shape.rows == rank, rules.file(), ": ", module, " has rank ",
          source.a.shape.rows, ", but adapter_config.json says ", rank);
  entries_.push_back({.module = module,
                      .shape = {source.b.shape.rows, source.a.shape.cols},
                      .rank = rank,
                      .scale = rules.scale(target)});
  sources_.push_back(source);
}

/// PEFT wraps the experts' module once for each targeted parameter, gate_up_proj innermost. Gate
/// and up then share A, and take half of B's rows each.
void AdapterFile::add_stack(const std::string& module, Source source, const Rules& rules) {
  const std::string experts = without_suffix(module, kWrapped);
  const bool fused = experts != module || !rules.targets_parameter(experts + ".down_proj");
  const std::string target = experts + (fused ? ".gate_up_proj" : ".down_proj");
  require(rules.targets_parameter(target), rules.file(), ": ", module,
          " holds stacked experts, but target_parameters does not name ", target);
  const std::vector<std::string> projections =
      fused ? std::vector<std::string>{"gate_proj", "up_proj"}
            : std::vector<std::string>{"down_proj"};
  const int64_t rank = rules.rank(target);
  const float scale = rules.scale(target);
  if (rules.has_transposed_stacks() && source.a.shape.rows % rank == 0) {
    std::tie(source.a, source.b) = transposed_stack(source.a, source.b, rank);
  }
  const Shape shape = {source.b.shape.rows / std::ssize(projections), source.a.shape.cols};
  require(source.a.shape.rows % rank == 0 &&
              shape.rows * std::ssize(projections) == source.b.shape.rows,
          rules.file(), ": the factors of ", module, " do not divide into experts of rank ", rank);

  source.alternating = source.a.shape.rows / rank;
  require_room(entries_.size(), source.alternating * std::ssize(projections), rules.file());
  for (source.expert = 0; source.expert < source.alternating; ++source.expert) {
    source.a_row = source.expert * rank;
    source.b_row = 0;
    for (const std::string& projection : projections) {
      entries_.push_back({.module = str(experts, ".", source.expert, ".", projection),
                          .shape = shape,
                          .rank = rank,
                          .scale = scale});
      sources_.push_back(source);
      source.b_row += shape.rows;
    }
  }
}

/// SGLang's layout: A is [experts or 1, rank, in] and B is [experts or 1, out, rank], where 1 means
/// shared. gate_up_proj has gate's rows and then up's in B, and in A too unless they have one A.
void AdapterFile::add_cube(const std::string& module, const StoredTensor& a, const StoredTensor& b,
                           const Rules& rules) {
  const std::map<std::string, std::vector<std::string>> known{
      {"gate_proj", {"gate_proj"}},
      {"w1", {"gate_proj"}},
      {"up_proj", {"up_proj"}},
      {"w3", {"up_proj"}},
      {"down_proj", {"down_proj"}},
      {"w2", {"down_proj"}},
      {"gate_up_proj", {"gate_proj", "up_proj"}}};
  const std::string experts = module.substr(0, module.rfind('.'));
  const auto found = known.find(module.substr(module.rfind('.') + 1));
  require(experts.ends_with(".experts") && found != known.end(), rules.file(), ": ", module,
          " has 3-D factors, but is not a projection of a layer's experts");
  const int64_t parts = std::ssize(found->second);
  const int64_t rank = rules.rank(module);
  const int64_t count = std::max(a.shape[0], b.shape[0]);
  const bool shared_a = a.shape[0] < count;
  const bool shared_b = b.shape[0] < count;
  require((a.shape[0] == b.shape[0] || std::min(a.shape[0], b.shape[0]) == 1) &&
              (a.shape[1] == rank || a.shape[1] == parts * rank) && b.shape[2] == rank &&
              b.shape[1] % parts == 0 && a.size() > 0 && b.size() > 0,
          rules.file(), ": the factors of ", module, " are ", a.description(), " and ",
          b.description(), ", not [experts or 1, ", rank, ", in] and [experts or 1, out, ", rank,
          "]");

  require_room(entries_.size(), count * parts, rules.file());
  const Shape shape{b.shape[1] / parts, a.shape[2]};
  for (int64_t expert = 0; expert < count; ++expert) {
    for (int64_t part = 0; part < parts; ++part) {
      entries_.push_back({str(experts, ".", expert, ".", found->second[part]), shape, rank,
                          rules.scale(module), shared_a, shared_b});
      sources_.push_back({.a = a.as_matrix(),
                          .b = b.as_matrix(),
                          .a_row = (shared_a ? 0 : expert) * a.shape[1] + part * rank % a.shape[1],
                          .b_row = (shared_b ? 0 : expert) * b.shape[1] + part * shape.rows});
    }
  }
}

const std::vector<LoraEntry>& AdapterFile::entries() const {
  return entries_;
}

LoraValues AdapterFile::read(size_t entry) const {
  const Source& source = sources_.at(entry);
  const auto& [module, shape, rank, scale, shared_a, shared_b] = entries_[entry];
  LoraValues values = {.a = std::vector<float>(rank * shape.cols),
                       .b = std::vector<float>(shape.rows * rank)};
  decode_rows(source.a, source.a_row, rank, values.a.data());
  if (source.alternating == 1) {
    decode_rows(source.b, source.b_row, shape.rows, values.b.data());
  } else {
    // An expert's rows of A are adjacent, but its columns of B alternate with the others'.
    HostMatrix elements = source.b;
    elements.shape = {source.b.shape.size(), 1};
    for (int64_t i = 0; i < std::ssize(values.b); ++i) {
      const int64_t place = (source.b_row * rank + i) * source.alternating + source.expert;
      decode_rows(elements, place, 1, &values.b[i]);
    }
  }
  // An adapter on every expert may be larger than memory.
  release(source.a);
  release(source.b);

  // In bf16 too, since an infinite factor would spoil the other adapters' rows of a batch.
  const auto finite = [](float value) {
    return std::isfinite(bf16_to_float(float_to_bf16(value)));
  };
  require(std::ranges::all_of(values.a, finite) && std::ranges::all_of(values.b, finite),
          "the adapter's factors for ", module, " hold a NaN or an infinity");
  return values;
}

}  // namespace nybble
