// What the other ranks do for a PassTeam.

#include <nlohmann/json.hpp>

#include "compress/block_statistics.h"
#include "compress/pass_team.h"
#include "compress/prune_saliency.h"

namespace nybble {
namespace {

void carry_out(const Json& order, const TeamMember& own) {
  LayerPass& pass = *own.pass;
  if (order.at("task") == "leave") {
    pass.discard();
    own.ranks.barrier();
    return;
  }
  pass.advance_to(order.at("layer").get<size_t>());
  if (order.at("task") == "experts") {
    measure_next_experts(pass, own.ranks);
  } else {
    BlockStatistics(pass.model().backend(), order.at("inputs")).measure(pass, own.ranks);
  }
}

}  // namespace

void assist_pass(const Communicator& ranks) {
  const TeamMember own = join_team(ranks);
  for (bool dismissed = false; !dismissed;) {
    const Json order = await_order(ranks);
    if (own.pass) {
      carry_out(order, own);
    }
    dismissed = order.at("task") == "leave";
  }
}

}  // namespace nybble
