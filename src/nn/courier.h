#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "nn/expert_cache.h"
#include "nn/weight_survey.h"

namespace nybble {

/// What has been fetched so far, in bytes.
struct WeightTraffic {
  int64_t from_host = 0;
  int64_t from_files = 0;
  int64_t left_to_cpu = 0;  ///< of experts that were computed there instead
};

/// A weight that comes and goes.
struct Lodger {
  const StackForm* form = nullptr;
  std::shared_ptr<Weight> weight;
  std::vector<Link::Image>* images = nullptr;  ///< of its first matrices
};

/// The transfers that bring some of one block's weights, one for each.
struct Delivery {
  size_t block = 0;
  std::vector<Transfer> transfers;
};

/// Brings matrices to the device: from their images in pinned memory, or else from their source.
/// A transfer waits for all earlier kernels, so it may overwrite whatever later ones will not read.
class Courier {
 public:
  Courier(Backend& backend, std::unique_ptr<WeightSource> source)
      : link_(backend.link()), source_(std::move(source)) {}

  const WeightSource& source() const { return *source_; }
  WeightTraffic& traffic() { return traffic_; }

  /// `memory` has room for `places` of the form's matrices.
  Lodger lodge(const StackForm& form, std::shared_ptr<std::byte> memory, int64_t places);
  /// Pins up to `most` of its matrices, and returns the bytes that this adds.
  int64_t make_images(const Lodger& lodger, int64_t most);
  Transfer bring(const Lodger& lodger, std::span<const ExpertCache::Arrival> arrivals);

 private:
  Link& link_;
  std::unique_ptr<WeightSource> source_;
  std::map<std::string, std::vector<Link::Image>> images_;  ///< by the source's keys
  WeightTraffic traffic_;
};

}  // namespace nybble
