#include "compress/pass_team.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "comm/crew.h"
#include "comm/transport.h"

namespace nybble {
namespace {

using Sequences = std::vector<std::vector<Token>>;

TeamMember take_part(const Communicator& ranks, const std::filesystem::path& folder,
                     const Sequences& sequences, LayerPassOptions options) {
  const auto busy = static_cast<int>(std::clamp<int64_t>(std::ssize(sequences), 1, ranks.size()));
  if (ranks.rank() >= busy) {
    return {};
  }
  std::vector<int> members(busy);
  std::iota(members.begin(), members.end(), 0);
  const Interval own = even_part(std::ssize(sequences), busy, ranks.rank());
  if (ranks.rank() > 0 && !options.work.empty()) {
    options.work /= str("rank-", ranks.rank());
  }
  options.model.ranks = ranks;
  const Sequences share(sequences.begin() + own.begin, sequences.begin() + own.end());
  return {ranks.split(members), std::make_unique<LayerPass>(folder, share, std::move(options))};
}

/// Rank 0 may round weights for minutes between two orders. An exchange that waited so long would
/// keep a GPU busy, and be taken for stuck; so orders go by the job's own line, if it has one.
Crew* line_of(const Communicator& ranks) {
  return ranks.size() > 1 ? ranks.transport()->crew().get() : nullptr;
}

}  // namespace

PassTeam::PassTeam(const std::filesystem::path& folder, const Sequences& sequences,
                   const LayerPassOptions& options)
    : all_(options.model.ranks) {
  const Communicator& ranks = options.model.ranks;
  if (ranks.size() > 1) {
    if (options.summon) {
      options.summon();
    }
    const Json job = {{"folder", std::filesystem::absolute(folder)},
                      {"work", options.work.empty() ? "" : std::filesystem::absolute(options.work)},
                      {"job", options.job},
                      {"batch_tokens", options.batch_tokens},
                      {"activations", options.model.device.activations},
                      {"epsilon", options.model.latent_norm_epsilon.value_or(0)},
                      {"sequences", sequences}};
    const std::vector<uint8_t> bytes = Json::to_cbor(job);
    ranks.broadcast_bytes({bytes.begin(), bytes.end()}, 0);
  }
  own_ = take_part(ranks, folder, sequences, options);
}

void PassTeam::order(Json task) const {
  task["layer"] = pass().layer();
  if (Crew* line = line_of(all_)) {
    line->send(Crew::Channel::engine, task.dump());
  } else {
    all_.broadcast_bytes(task.dump(), 0);
  }
}

void PassTeam::dismiss() const {
  order({{"task", "leave"}});
  ranks().barrier();
}

Json await_order(const Communicator& ranks) {
  Crew* line = line_of(ranks);
  const std::optional<std::string> order =
      line != nullptr ? line->receive(Crew::Channel::engine) : ranks.broadcast_bytes("", 0);
  require(order.has_value(), "rank 0 ended the job during a calibration");
  return Json::parse(*order);
}

TeamMember join_team(const Communicator& ranks) {
  const Json job = Json::from_cbor(ranks.broadcast_bytes("", 0));
  LayerPassOptions options{.work = job.at("work").get<std::string>(),
                           .job = job.at("job").get<std::string>(),
                           .batch_tokens = job.at("batch_tokens").get<int64_t>()};
  options.model.device.activations = job.at("activations").get<DType>();
  if (const auto epsilon = job.at("epsilon").get<float>(); epsilon > 0) {
    options.model.latent_norm_epsilon = epsilon;
  }
  return take_part(ranks, job.at("folder").get<std::string>(), job.at("sequences").get<Sequences>(),
                   std::move(options));
}

}  // namespace nybble
