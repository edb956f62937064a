#include "bench/bench.h"

#include <algorithm>

#include "bench/parts.h"
#include "bench/streaming.h"

namespace nybble::bench {
namespace {

struct Part {
  std::string name;
  void (*run)(const Rig&, const Case&, const Report&);
  std::vector<Case> cases;
  bool only_by_name = false;
};

std::vector<Part> standard_parts() {
  const Depth two{.layers = 2, .dense_layers = 1};
  const Depth first_eight{.layers = 8, .dense_layers = 3};
  const Depth eight_sparse{.layers = 8, .dense_layers = 0};
  const Depth whole{.layers = 78, .dense_layers = 3};
  const std::vector<int64_t> batches{1, 16, 64};
  return {
      {"experts", time_experts, {{.tokens = {1, 4, 16, 64, 256, 1024, 4096, 16384}, .rank = 64}}},
      {"attention", time_attention, {{.tokens = {8192}}}},
      {"decode",
       time_decode,
       {{.tokens = batches, .depth = two},
        {.tokens = batches, .depth = eight_sparse},
        {.tokens = batches, .depth = eight_sparse, .also = {"o_proj", "q_b_proj"}}}},
      {"streamed-train",
       time_streamed_training,
       {{.tokens = {65536}, .depth = whole, .context = 4096, .rank = 16, .targets = {"experts"}}},
       true},
      {"streamed-rl",
       time_streamed_rl,
       {{.tokens = {4}, .depth = whole, .context = 64, .rank = 16, .targets = {"experts"}}},
       true},
      {"streamed-decode",
       time_streamed_decode,
       {{.tokens = {1, 64}, .depth = whole, .context = 128}},
       true},
      {"draft", time_draft, {{.tokens = batches, .depth = eight_sparse}}},
      {"prefill", time_prefill, {{.tokens = {8192, 32768, 131072}, .depth = two}}},
      {"train",
       time_training,
       {{.tokens = {4096, 8192}, .depth = two, .rank = 64, .targets = {"experts"}},
        {.tokens = {32768}, .depth = two, .rank = 16, .targets = {"all-linear"}},
        {.tokens = {16384}, .depth = first_eight, .rank = 16, .targets = {"mlp"}}}},
      {"rl",
       time_rl,
       {{.tokens = {64}, .depth = two, .context = 512, .rank = 16, .targets = {"all-linear"}}}},
      {"share", time_share, {{.tokens = {8192}, .depth = whole, .rank = 16}}, true},
      {"recipe",
       time_recipe,
       {{.tokens = {8192}, .depth = whole, .rank = 64, .targets = {"mlp"}}},
       true},
  };
}

bool is_custom(const Options& options) {
  return !options.tokens.empty() || options.layers || options.dense_layers || options.context ||
         options.rank || !options.targets.empty() || !options.also.empty();
}

Case customized(Case work, const Options& options) {
  if (!options.tokens.empty()) {
    work.tokens = options.tokens;
  }
  if (!options.targets.empty()) {
    work.targets = options.targets;
  }
  work.also = options.also;
  work.depth.layers = options.layers.value_or(work.depth.layers);
  work.depth.dense_layers = options.dense_layers.value_or(work.depth.dense_layers);
  work.context = options.context.value_or(work.context);
  work.rank = options.rank.value_or(work.rank);
  return work;
}

std::vector<Case> chosen_cases(const Part& part, const Options& options, bool on_cpu) {
  std::vector<Case> cases = part.cases;
  for (Case& work : cases) {
    if (options.miniature) {
      work.tokens = {4, 40};
      work.context = 40;
    } else if (on_cpu) {
      work.tokens = {1, 16};
    }
  }
  if (is_custom(options) || (on_cpu && !options.miniature)) {
    return {customized(cases.front(), options)};
  }
  return cases;
}

void check(const Options& options) {
  constexpr int64_t kMostTokens = 1 << 19;
  for (const int64_t tokens : options.tokens) {
    require(tokens > 0 && tokens <= kMostTokens, "a count of tokens must be from 1 to ",
            kMostTokens, ", not ", tokens);
  }
  const int64_t context = options.context.value_or(1);
  require(context > 0 && context <= kMostTokens, "the context must be from 1 to ", kMostTokens,
          " tokens, not ", context);
  const int64_t layers = options.layers.value_or(1);
  require(layers > 0 && layers <= 78, "GLM-5.2 has from 1 to 78 layers to take, not ", layers);
  require(options.dense_layers.value_or(0) >= 0, "the dense layers cannot be fewer than none");
  require(options.rank.value_or(0) >= 0, "an adapter's rank cannot be negative");
}

}  // namespace

void run(std::vector<std::string> parts, const Options& options, const Report& report) {
  check(options);
  const std::vector<Part> known = standard_parts();
  for (const std::string& name : parts) {
    require(std::ranges::count(known, name, &Part::name) > 0, "unknown benchmark '", name,
            "': choose from experts, attention, decode, draft, prefill, train, rl, share, recipe, "
            "streamed-train, streamed-rl and streamed-decode");
  }

  const Rig rig(options);
  const bool on_cpu = rig.backend->device() == "cpu";
  if (parts.empty() && on_cpu && !options.miniature) {
    parts = {"experts"};
  }
  report({{"part", "device"},
          {"device", rig.backend->description()},
          {"read_gb_per_s", rig.peaks.bytes_per_second / 1e9},
          {"bf16_tflops", rig.peaks.flops_per_second / 1e12},
          {"bf16_source", rig.peaks.flops_source}});

  for (const Part& part : known) {
    if (parts.empty() ? part.only_by_name : std::ranges::count(parts, part.name) == 0) {
      continue;
    }
    for (const Case& work : chosen_cases(part, options, on_cpu)) {
      part.run(rig, work, [&](Row row) {
        row.insert(row.begin(), {"part", part.name});
        report(row);
      });
      rig.backend->arena().trim();
    }
  }
}

}  // namespace nybble::bench
