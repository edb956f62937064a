#pragma once

// Generation on rollout servers, in the terms of SGLang's /generate. The caller carries the bytes.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/request.h"

namespace nybble {

/// The requests that go to one server in one HTTP request.
struct Bundle {
  /// Well within the sequences and the body that a server takes by default.
  static constexpr size_t kMostRequests = 256;
  static constexpr size_t kMostTokens = size_t{1} << 20;

  int64_t server = 0;
  std::vector<size_t> requests;
};

/// One batch of requests, and the answers that have come.
class Round {
 public:
  /// Of a request's sampling options, only the temperature, top-p and seed are sent.
  Round(std::vector<Request> requests, int64_t vocabulary);

  /// Each request's place is from 0 to below 1, and each server takes an equal range of places.
  /// So neighbours, and later requests of the same place, meet the same prefix cache.
  std::vector<Bundle> deal(std::span<const double> places, int64_t servers) const;
  /// Shares out evenly a bundle whose server has failed.
  std::vector<Bundle> redeal(const Bundle& bundle, int64_t servers) const;

  /// `raw_seed`, which only nybble's server knows, makes it draw what a local engine would.
  std::string body(const Bundle& bundle, const std::string& adapter, bool raw_seed) const;
  /// Fails, and keeps nothing, unless the reply holds a whole answer to each of the requests.
  void receive(const Bundle& bundle, std::string_view reply);

  /// In the requests' order. Fails if one is unanswered.
  const std::vector<Completion>& completions() const;

 private:
  std::vector<Bundle> pack(const std::vector<std::vector<size_t>>& shares) const;

  std::vector<Request> requests_;
  int64_t vocabulary_;
  std::vector<Completion> completions_;  ///< with no tokens until they are answered
};

}  // namespace nybble
