#include "plan/job.h"

#include <algorithm>

#include "engine/options.h"
#include "nn/adapter_targets.h"

namespace nybble::plan {

AdapterForm new_adapter_form(const TensorTable& table, const AdapterOptions& options) {
  require(options.rank > 0, "an adapter's rank must be positive, not ", options.rank);
  AdapterForm form;
  for (const auto& [block, spec] : chosen_layers(table, options.targets)) {
    const bool shares = options.shared_outer && spec.role == Role::routed_expert;
    const bool down = spec.name.ends_with("down_proj");
    form[table.blocks[block].full_name(spec)] = {options.rank, shares && !down, shares && down};
  }
  return form;
}

AdapterForm saved_adapter_form(const TensorTable& table, const std::filesystem::path& folder) {
  const AdapterFile file = AdapterFile::ignoring_copies(folder);
  AdapterForm form;
  for (const SavedLayer& saved : saved_layers(table, file, "the adapter " + folder.string())) {
    const LoraEntry& entry = file.entries()[saved.entries.front()];
    form[entry.module] = {entry.rank, entry.shared_a, entry.shared_b};
  }
  return form;
}

Pass micro_batch(const Job& job, const Setup& setup) {
  // A sequence's last token is only a target, and its first is none.
  const int64_t tokens = std::max<int64_t>(job.length() - 1, 1);
  return {.sequences = std::clamp<int64_t>(setup.batch_tokens / tokens, 1, setup.own_sequences()),
          .tokens = tokens,
          .outputs = std::min(job.reply_tokens, tokens)};
}

int64_t engine_step_tokens(const Job& job, const Setup& setup) {
  return job.kind == JobKind::serve ? setup.batch_tokens : EngineOptions().batch_tokens;
}

int64_t running_sequences(const Job& job, const Setup& setup) {
  const int64_t own = setup.own_sequences();
  return job.kind == JobKind::serve ? own : std::min(own, EngineOptions().max_running);
}

}  // namespace nybble::plan
