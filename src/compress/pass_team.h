#pragma once

// Calibration on several ranks. A pass holds one layer at a time, so no layout needs to cut it:
// each rank takes a run of the sequences through a pass of its own, and they add up what they saw.

#include <memory>
#include <vector>

#include "compress/layer_pass.h"
#include "format/json.h"

namespace nybble {

/// One rank's part of the work.
struct TeamMember {
  Communicator ranks;  ///< those that have sequences
  std::unique_ptr<LayerPass> pass;
};

/// Rank 0's side. On one rank it is only that rank's pass.
class PassTeam {
 public:
  /// Calls `options.summon` if `options.model.ranks` has others.
  PassTeam(const std::filesystem::path& folder, const std::vector<std::vector<Token>>& sequences,
           const LayerPassOptions& options);

  LayerPass& pass() const { return *own_.pass; }
  const Communicator& ranks() const { return own_.ranks; }

  /// Has the others do at the pass's next layer what this rank is about to: see pass_assistant.cpp.
  void order(Json task) const;
  /// The others delete their states, and return.
  void dismiss() const;

 private:
  Communicator all_;
  TeamMember own_;
};

/// The others' side of the constructor. A rank that gets no sequences has no pass.
TeamMember join_team(const Communicator& ranks);

/// Sleeps until rank 0's next order.
Json await_order(const Communicator& ranks);

/// Serves rank 0's team until it is dismissed.
void assist_pass(const Communicator& ranks);

}  // namespace nybble
