#include "plan/outline.h"

#include <algorithm>
#include <string_view>

#include "compress/quantization_config.h"
#include "format/fp8.h"
#include "format/settings.h"
#include "models/family.h"
#include "models/random_checkpoint.h"

namespace nybble::plan {
namespace {

constexpr int64_t kScaleBytes = 4;

int64_t nvfp4_bytes(Shape shape) {
  return shape.size() / 2 + shape.size() / kNvfp4Block;
}

/// The tensors that hold one matrix or vector.
struct Stored {
  int64_t bytes = 0;
  int64_t tensors = 1;
};

/// How the config files say that each tensor is stored.
class Scheme {
 public:
  explicit Scheme(const std::filesystem::path& folder)
      : nvfp4_(folder), fp8_block_(configured_fp8_block(folder)) {
    const Settings settings(folder / "config.json");
    const Settings quantization = settings.object("quantization_config");
    const std::string method = quantization.text("quant_method", "");
    fp8_ = method == "fp8";
    unconverted_ = quantization.texts("modules_to_not_convert");
    plain_bytes_ = settings.text("dtype", settings.text("torch_dtype", "")) == "float32" ? 4 : 2;
    quantization.check(fp8_ || nvfp4_.is_understood(), "quant_method",
                       "without the weight files, only the sizes of NVFP4, FP8 and unquantized "
                       "checkpoints are known");
  }

  Packing packing(const std::string& module, const TensorSpec& tensor) const {
    if (tensor.is_vector() || is_never_quantized(module, ServingEngine::sglang)) {
      return Packing::plain;
    }
    if (!fp8_) {
      return nvfp4_.meant_for(module);
    }
    const auto covers = [&](const std::string& name) {
      return module.starts_with(name) && (module == name || module[name.size()] == '.');
    };
    const bool kept = tensor.role == Role::head || std::ranges::any_of(unconverted_, covers);
    return kept ? Packing::plain : Packing::fp8;
  }

  Stored stored(const std::string& module, Shape shape, Packing packing) const {
    if (packing == Packing::plain) {
      const bool wide = std::string_view(stored_dtype(module)) == "F32";
      return {shape.size() * (wide ? 4 : plain_bytes_)};
    }
    if (packing == Packing::fp8) {
      const int64_t scales =
          ceil_div(shape.rows, fp8_block_.rows) * ceil_div(shape.cols, fp8_block_.cols);
      return {shape.size() + scales * kScaleBytes, 2};
    }
    const int64_t scalars = nvfp4_.quantizes_inputs(module) ? 2 : 1;
    return {nvfp4_bytes(shape) + scalars * kScaleBytes, 2 + scalars};
  }

 private:
  QuantizationConfig nvfp4_;
  bool fp8_ = false;
  Shape fp8_block_;
  std::vector<std::string> unconverted_;
  int64_t plain_bytes_ = 2;
};

}  // namespace

Outline::Outline(const std::filesystem::path& folder)
    : config_(read_model_config(folder)), table_(tensor_table(config_)) {
  if (config_.prediction_layers > 0) {
    prediction_ = prediction_table(config_);
  }
  try {
    read_files(folder);
  } catch (const Error&) {
    // They are missing or incomplete. Loading the model says which.
    read_config(folder);
  }
}

void Outline::read_config(const std::filesystem::path& folder) {
  const Scheme scheme(folder);
  const auto add = [&](const TensorTable& table, int64_t copies) {
    for (const BlockSpec& block : table.blocks) {
      for (const TensorSpec& tensor : block.tensors) {
        const std::string module = block.full_name(tensor);
        packings_[module] = scheme.packing(module, tensor);
        const Stored stored = scheme.stored(module, tensor.shape, packings_[module]);
        checkpoint_bytes_ += copies * tensor.count * stored.bytes;
        checkpoint_tensors_ += copies * tensor.count * stored.tensors;
      }
    }
  };
  add(table_, 1);
  add(prediction_, config_.prediction_layers);
}

void Outline::read_files(const std::filesystem::path& folder) {
  const Checkpoint checkpoint(folder);
  const auto add = [&](const BlockSpec& block) {
    for (const TensorSpec& tensor : block.tensors) {
      if (!tensor.is_vector()) {
        const std::string module = block.full_name(tensor);
        packings_[module] = checkpoint.locate_matrix(module, tensor.shape).packing;
      }
    }
  };
  std::ranges::for_each(table_.blocks, add);
  for (const BlockSpec& block : prediction_.blocks) {
    if (checkpoint.find(block.full_name(block.tensors.front())) != nullptr) {
      add(block);
    }
  }
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    checkpoint_bytes_ += tensor.bytes();
  }
  checkpoint_tensors_ = std::ssize(checkpoint.tensors());
  has_files_ = true;
}

Packing Outline::packing(const BlockSpec& block, const TensorSpec& tensor) const {
  const auto found = packings_.find(block.full_name(tensor));
  return found == packings_.end() ? Packing::plain : found->second;
}

bool Outline::is_nvfp4(const BlockSpec& block, const TensorSpec& tensor) const {
  const Packing stored = packing(block, tensor);
  return stored == Packing::modelopt || stored == Packing::compressed_tensors;
}

int64_t Outline::loaded_bytes(const BlockSpec& block, const TensorSpec& tensor) const {
  if (is_nvfp4(block, tensor)) {
    return tensor.count * nvfp4_bytes(tensor.shape);
  }
  return tensor.count * tensor.shape.size() * (tensor.is_vector() ? 4 : 2);
}

}  // namespace nybble::plan
