#include "remote/round.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/json_parser.h"

namespace nybble {
namespace {

constexpr const char* kNotAReply = "the reply is not one of /generate";

Json sampling_params(const Request& request, bool raw_seed) {
  Json params = {
      {"max_new_tokens", request.max_tokens},   {"temperature", request.sampling.temperature},
      {"top_p", request.sampling.top_p},        {"stop_token_ids", request.stop_tokens},
      {"sampling_seed", request.sampling.seed}, {"no_stop_trim", true}};
  if (raw_seed) {
    params["raw_seed"] = true;
  }
  return params;
}

/// The tokens come from the list of log-probabilities, in which every server keeps the stop token.
Completion read_completion(const Json& answer, const Request& request, int64_t vocabulary) {
  const Json& info = answer.at("meta_info");
  const auto ending = info.at("finish_reason").at("type").get<std::string>();
  require(ending == "stop" || ending == "length", "a reply ended with the reason '", ending, "'");
  require(info.at("prompt_tokens") == request.prompt.size(), "a prompt of ", request.prompt.size(),
          " tokens was read as ", info.at("prompt_tokens"));

  Completion completion;
  for (const Json& entry : info.at("output_token_logprobs")) {
    const auto logprob = entry.at(0).get<float>();
    const auto token = entry.at(1).get<int64_t>();
    require(std::isfinite(logprob), "a log-probability is not finite");
    require(0 <= token && token < vocabulary, "token ", token, " is not in the vocabulary");
    completion.logprobs.push_back(logprob);
    completion.tokens.push_back(static_cast<Token>(token));
  }
  const int64_t count = std::ssize(completion.tokens);
  require(0 < count && count <= request.max_tokens, "a reply has ", count,
          " tokens, and its limit was ", request.max_tokens);
  // SGLang says "length" of a stop token that is also the last one allowed.
  completion.stopped =
      ending == "stop" || std::ranges::count(request.stop_tokens, completion.tokens.back()) > 0;
  require(completion.stopped || count == request.max_tokens, "a reply was cut after ", count,
          " of its ", request.max_tokens, " tokens: raise the server's --context-length");
  completion.cached_tokens = info.value("cached_tokens", int64_t{0});
  return completion;
}

}  // namespace

Round::Round(std::vector<Request> requests, int64_t vocabulary)
    : requests_(std::move(requests)), vocabulary_(vocabulary), completions_(requests_.size()) {}

std::vector<Bundle> Round::deal(std::span<const double> places, int64_t servers) const {
  require(servers > 0 && places.size() == requests_.size(),
          "a round needs a server, and a place for each request");
  std::vector<std::vector<size_t>> shares(servers);
  for (size_t index = 0; index < places.size(); ++index) {
    require(0 <= places[index] && places[index] < 1, "a place cannot be ", places[index]);
    shares[static_cast<size_t>(places[index] * static_cast<double>(servers))].push_back(index);
  }
  return pack(shares);
}

std::vector<Bundle> Round::redeal(const Bundle& bundle, int64_t servers) const {
  require(servers > 0, "a round needs a server");
  std::vector<std::vector<size_t>> shares(servers);
  for (size_t index = 0; index < bundle.requests.size(); ++index) {
    shares[index * shares.size() / bundle.requests.size()].push_back(bundle.requests[index]);
  }
  return pack(shares);
}

std::vector<Bundle> Round::pack(const std::vector<std::vector<size_t>>& shares) const {
  std::vector<Bundle> bundles;
  for (int64_t server = 0; server < std::ssize(shares); ++server) {
    size_t tokens = 0;
    for (const size_t index : shares[server]) {
      const size_t length = requests_.at(index).prompt.size();
      if (index == shares[server].front() || tokens + length > Bundle::kMostTokens ||
          bundles.back().requests.size() == Bundle::kMostRequests) {
        bundles.push_back({server, {}});
        tokens = 0;
      }
      bundles.back().requests.push_back(index);
      tokens += length;
    }
  }
  return bundles;
}

std::string Round::body(const Bundle& bundle, const std::string& adapter, bool raw_seed) const {
  Json body = {{"lora_path", adapter}, {"return_logprob", true}};
  for (const size_t index : bundle.requests) {
    body["input_ids"].push_back(requests_.at(index).prompt);
    body["sampling_params"].push_back(sampling_params(requests_[index], raw_seed));
  }
  return body.dump();
}

void Round::receive(const Bundle& bundle, std::string_view reply) {
  std::vector<Completion> received;
  try {
    const Json answers = parse_json(reply, kNotAReply);
    require(answers.is_array() && answers.size() == bundle.requests.size(),
            "the reply is not a list of ", bundle.requests.size(), " answers");
    for (size_t index = 0; index < answers.size(); ++index) {
      const Request& request = requests_.at(bundle.requests[index]);
      received.push_back(read_completion(answers[index], request, vocabulary_));
    }
  } catch (const Json::exception& error) {
    fail(kNotAReply, ": ", error.what());
  }
  for (size_t index = 0; index < received.size(); ++index) {
    completions_[bundle.requests[index]] = std::move(received[index]);
  }
}

const std::vector<Completion>& Round::completions() const {
  const auto unanswered = [](const Completion& completion) { return completion.tokens.empty(); };
  require(std::ranges::none_of(completions_, unanswered), "a request has not been answered");
  return completions_;
}

}  // namespace nybble
