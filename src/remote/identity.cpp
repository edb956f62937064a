#include "remote/identity.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/random.h"
#include "format/checkpoint.h"
#include "format/json_parser.h"

namespace nybble {
namespace {

constexpr int64_t kSampleBytes = 256;
/// Every tensor is sampled but the routed experts', of which a large model has 200,000.
constexpr uint64_t kOneExpertIn = 64;
constexpr size_t kFewTensors = 4096;

}  // namespace

std::string checkpoint_digest(const std::filesystem::path& folder) {
  const nlohmann::json sorted_config = read_json(folder / "config.json");
  uint64_t digest = named_seed(0, sorted_config.dump());
  const Checkpoint checkpoint(folder);
  const bool few = checkpoint.tensors().size() <= kFewTensors;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    digest = named_seed(digest, name + tensor.description());
    const bool routed = name.find(".experts.") != std::string::npos;
    if (few || !routed || named_seed(0, name) % kOneExpertIn == 0) {
      const int64_t bytes = std::min(tensor.bytes(), kSampleBytes);
      const auto* middle =
          reinterpret_cast<const char*>(tensor.data) + (tensor.bytes() - bytes) / 2;
      digest = named_seed(digest, std::string_view(middle, bytes));
    }
  }
  return str(std::hex, std::setfill('0'), std::setw(16), digest);
}

Probe::Probe(std::vector<Token> tokens, std::vector<float> logprobs)
    : tokens_(std::move(tokens)), logprobs_(std::move(logprobs)) {
  require(!logprobs_.empty() && tokens_.size() == logprobs_.size() + 1,
          "a probe needs a log-probability for each token after the first");
}

std::string Probe::body() const {
  const Json body = {{"input_ids", tokens_},
                     {"sampling_params", {{"max_new_tokens", 1}, {"temperature", 1}}},
                     {"return_logprob", true},
                     {"logprob_start_len", 0}};
  return body.dump();
}

std::string Probe::difference(std::string_view reply) const {
  const std::string lead = "the reply is not one of /generate";
  double gap = 0;
  try {
    const Json scores = parse_json(reply, lead).at("meta_info").at("input_token_logprobs");
    for (size_t index = 0; index < logprobs_.size(); ++index) {
      gap += std::abs(scores.at(index + 1).at(0).get<double>() - logprobs_[index]);
    }
  } catch (const Json::exception& error) {
    fail(lead, ": ", error.what());
  }
  gap /= static_cast<double>(logprobs_.size());
  if (gap <= kLargestGap) {
    return {};
  }
  return str("its log-probabilities of a fixed text are ", std::setprecision(3), gap,
             " from the trainer's on average, and ", kLargestGap, " is allowed");
}

}  // namespace nybble
