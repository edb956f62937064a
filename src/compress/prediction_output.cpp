#include "compress/prediction_output.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "compress/derived.h"
#include "models/family.h"
#include "models/prediction_layer.h"
#include "models/random_checkpoint.h"

namespace nybble {
namespace {

WriteStep parameter_step(Backend& backend, const Parameters& layer, const FileTensor& tensor) {
  const TensorHeader header{tensor.name, stored_dtype(tensor.name), tensor.shape};
  const auto write = [&backend, &layer, header](ShardWriter& writer) {
    append_floats(header, layer.read(backend, header.name), writer);
    return Figures();
  };
  return {.outputs = {header}, .write = write};
}

void add_once(Json& list, const std::string& entry) {
  if (!list.is_array() || std::find(list.begin(), list.end(), entry) == list.end()) {
    list.push_back(entry);
  }
}

/// Each format has its own list, and its own way to match a name against it.
void exclude_from_quantization(const BlockSpec& block, int64_t index, Json& settings) {
  const std::string method = settings.value("quant_method", "modelopt");
  if (method == "compressed-tensors") {
    add_once(settings["ignore"], str(R"(re:model\.layers\.)", index, R"(\..*)"));
    add_once(settings["ignore"], R"(re:model\.decoder\..*)");  // SGLang's name for the layer
  } else if (method == "fp8") {
    for (const TensorSpec& spec : block.tensors) {
      for (int64_t expert = 0; expert < spec.count && !spec.is_vector(); ++expert) {
        add_once(settings["modules_to_not_convert"], block.full_name(spec, expert));
      }
    }
  } else {
    add_once(settings["ignore"], block.prefix + "*");
  }
}

void declare_layer(const Checkpoint& source, const BlockSpec& block, int64_t index,
                   DerivedCheckpoint& out) {
  Json& config = out.config();
  if (const char* key = "quantization_config"; config.contains(key) && config[key].is_object()) {
    exclude_from_quantization(block, index, config[key]);
  }
  if (const char* name = "hf_quant_config.json"; is_present(source.folder() / name)) {
    Json summary = read_json(source.folder() / name);
    add_once(summary["quantization"]["exclude_modules"], block.prefix + "*");
    write_json(out.staging() / name, summary);
  }
}

}  // namespace

void write_with_prediction_layer(const Model& model, const Parameters& layer,
                                 const std::filesystem::path& out,
                                 const std::function<void()>& train) {
  const ModelConfig& config = model.config();
  const AdapterBase base = model.adapter_base();
  require(base.checkpoint != nullptr, "this model has no checkpoint to copy");
  base.table->require_own_names("training a prediction layer");
  const Checkpoint source = open_source(base.checkpoint->folder(), *base.table);
  const TensorTable table = prediction_table(config);
  const BlockSpec& block = table.blocks.front();

  std::vector<WriteStep> steps;
  for (const auto& [name, tensor] : source.tensors()) {
    const auto holds = [&name](const Spare& spare) { return name.starts_with(spare.prefix); };
    if (!name.starts_with(block.prefix) || std::ranges::any_of(table.spares, holds)) {
      steps.push_back(copy_step(tensor));
    }
  }
  for (const FileTensor& tensor : file_tensors(block)) {
    steps.push_back(parameter_step(model.backend(), layer, tensor));
  }
  int64_t bytes = 0;
  for (const WriteStep& step : steps) {
    bytes += step.outputs.front().bytes();
  }

  // Training does not resume, so no shard of an earlier run may be taken for this one's.
  DerivedCheckpoint derived(source, out, {.job = str("prediction layer ", std::random_device()())});
  derived.require_space(bytes);
  declare_layer(source, block, config.layers, derived);
  if (!has_prediction_layer(config, source)) {
    derived.config()["num_nextn_predict_layers"] = 1;
  }
  train();
  derived.write(steps);
  derived.commit();
}

}  // namespace nybble
