#include "compress/prune.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "passes.h"
#include "progress.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

namespace fs = std::filesystem;

using Rows = std::vector<std::vector<Token>>;
using StageProgress = decltype(PruneOptions::on_progress);

std::string prune(const fs::path& source, const fs::path& out, int64_t keep,
                  const std::string& method, uint64_t seed, Rows sequences,
                  const std::optional<fs::path>& statistics, Rows held_out,
                  const std::string& device, const std::string& precision, int threads,
                  std::optional<float> latent_norm_eps, std::optional<int64_t> weight_memory,
                  int64_t batch_tokens, int64_t shard_bytes, const StageProgress& on_progress,
                  const Communicator* ranks, const std::function<void()>& summon) {
  const nb::gil_scoped_release released;
  return prune_checkpoint(
      source, out,
      {.keep = keep,
       .method = prune_method_named(method),
       .seed = seed,
       .sequences = std::move(sequences),
       .statistics = statistics.value_or(fs::path()),
       .held_out = std::move(held_out),
       .model = pass_options(device, precision, threads, latent_norm_eps, weight_memory, ranks),
       .batch_tokens = batch_tokens,
       .shards = {.shard_bytes = shard_bytes},
       .on_progress = interruptible(on_progress),
       .summon = summon});
}

}  // namespace

void bind_prune(nb::module_& module) {
  module.def("prune", &prune, "source"_a, "out"_a, nb::kw_only(), "keep"_a, "method"_a, "seed"_a,
             "sequences"_a, "statistics"_a.none(), "held_out"_a, "device"_a, "precision"_a,
             "threads"_a, "latent_norm_eps"_a.none(), "weight_memory"_a.none(), "batch_tokens"_a,
             "shard_bytes"_a, "on_progress"_a.none(), "ranks"_a = nb::none(),
             "summon"_a.none() = nb::none());
}

}  // namespace nybble
