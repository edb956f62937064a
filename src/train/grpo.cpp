#include "train/grpo.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

namespace nybble {
namespace {

struct ByContent {
  bool operator()(const Trajectory& a, const Trajectory& b) const {
    return std::tie(a.example.tokens, a.example.targets, a.sampled) <
           std::tie(b.example.tokens, b.example.targets, b.sampled);
  }
};

double fraction(double part, double whole) {
  return whole > 0 ? part / whole : 0;
}

}  // namespace

PolicyBatch::PolicyBatch(Trainer& trainer, std::span<const Group> groups,
                         const GrpoOptions& options)
    : trainer_(&trainer), options_(options) {
  options.loss.check();
  add_episodes(groups);
  weigh_members();
  if (options.loss.kl > 0) {
    std::vector<std::vector<float>> reference = logprobs_under(options.reference);
    for (size_t index = 0; index < sequences_.size(); ++index) {
      sequences_[index].reference = std::move(reference[index]);
    }
  }
}

void PolicyBatch::add_episodes(std::span<const Group> groups) {
  std::map<Trajectory, Sequence, ByContent> distinct;
  bool any_token = false;
  for (const Group& group : groups) {
    std::vector<double> rewards(group.size());
    std::ranges::transform(group, rewards.begin(), &Episode::reward);
    const std::vector<double> advantages = options_.loss.advantages(rewards);
    counts_.flat_groups += std::ranges::all_of(advantages, [](double a) { return a == 0; }) ? 1 : 0;
    counts_.reward = std::accumulate(rewards.begin(), rewards.end(), counts_.reward);
    for (size_t index = 0; index < group.size(); ++index) {
      Member member{.advantage = advantages[index]};
      for (Trajectory& trajectory : trajectories_of(group[index])) {
        any_token = true;
        if (!(group[index].truncated && options_.loss.mask_truncated)) {
          member.tokens += std::ssize(trajectory.sampled);
          ++member.sequences;
          distinct[std::move(trajectory)].members.push_back(members_.size());
        }
      }
      counts_.tokens += member.tokens;
      members_.push_back(member);
    }
  }
  require(any_token, "the episodes hold no sampled token to train");
  counts_.reward /= static_cast<double>(members_.size());

  for (const bool wanted : {true, false}) {
    for (const auto& [trajectory, sequence] : distinct) {
      if (has_gradient(sequence) == wanted) {
        examples_.push_back(trajectory.example);
        sequences_.push_back({trajectory.sampled, sequence.members});
        with_gradient_ += wanted ? 1 : 0;
      }
    }
  }
}

void PolicyBatch::weigh_members() {
  const Averaging averaging = options_.loss.averaging;
  for (Member& member : members_) {
    const int64_t each =
        averaging == Averaging::constant ? options_.loss.max_tokens : member.tokens;
    const int64_t all =
        averaging == Averaging::tokens ? counts_.tokens : std::ssize(members_) * each;
    member.weight = fraction(1, static_cast<double>(all));
  }
}

bool PolicyBatch::has_gradient(const Sequence& sequence) const {
  return options_.loss.kl > 0 || options_.loss.entropy != 0 ||
         std::ranges::any_of(sequence.members,
                             [&](size_t member) { return members_[member].advantage != 0; });
}

/// Unlike `score`, it lets values that are not finite pass, for the update to report.
std::vector<std::vector<float>> PolicyBatch::logprobs_under(const Adapter* adapter) const {
  ScoringOptions scoring = trainer_->scoring(options_.temperature);
  scoring.adapter = adapter;
  std::vector<std::vector<float>> logprobs(examples_.size());
  visit_scores(trainer_->model(), examples_, scoring, nullptr,
               [&](size_t index, TargetScores scores, TargetGradients) {
                 logprobs[index].assign(scores.logprobs.begin(), scores.logprobs.end());
               });
  return logprobs;
}

void PolicyBatch::remember_policy() {
  std::vector<std::vector<float>> logprobs = logprobs_under(trainer_->scoring().adapter);
  for (size_t index = 0; index < sequences_.size(); ++index) {
    sequences_[index].old = std::move(logprobs[index]);
  }
}

double PolicyBatch::summed_log_ratio(size_t sequence, std::span<const float> logprobs) const {
  return std::inner_product(logprobs.begin(), logprobs.end(), sequences_[sequence].old.begin(), 0.0,
                            std::plus(), std::minus<double>());
}

/// An episode of several sequences needs its ratio before the first of them is differentiated.
void PolicyBatch::measure_split_episodes() {
  const auto is_split = [](const Member& member) { return member.sequences > 1; };
  if (std::ranges::none_of(members_, is_split) || sequences_.front().old.empty()) {
    return;
  }
  for (Member& member : members_) {
    member.log_ratio = 0;
  }
  const std::vector<std::vector<float>> logprobs = logprobs_under(trainer_->scoring().adapter);
  for (size_t index = 0; index < sequences_.size(); ++index) {
    const double sum = summed_log_ratio(index, logprobs[index]);
    for (const size_t member : sequences_[index].members) {
      members_[member].log_ratio += sum / static_cast<double>(members_[member].tokens);
    }
  }
}

/// With an episode's ratio, each token's term is the episode's; so the derivative by the mean
/// log-ratio, summed over the T tokens, is again one token's slope.
void PolicyBatch::add_terms(size_t index, TargetScores scores, TargetGradients gradients,
                            GrpoMetrics& metrics) {
  const PolicyLoss& loss = options_.loss;
  Sequence& sequence = sequences_[index];
  if (sequence.old.empty()) {
    sequence.old.assign(scores.logprobs.begin(), scores.logprobs.end());
  }
  const double own_log_ratio =
      summed_log_ratio(index, scores.logprobs) / static_cast<double>(scores.logprobs.size());

  for (size_t token = 0; token < scores.logprobs.size(); ++token) {
    const double logprob = scores.logprobs[token];
    const double gap = double{sequence.old[token]} - sequence.sampled[token];
    const double correction = loss.correction_for(gap);
    const bool corrected = loss.correction != Correction::none && correction != std::exp(gap);
    double weight = 0;
    double slope = 0;
    for (const size_t place : sequence.members) {
      const Member& member = members_[place];
      const double whole = member.sequences > 1 ? member.log_ratio : own_log_ratio;
      const LossTerm term = loss.policy_term(
          loss.episode_ratio ? whole : logprob - sequence.old[token], logprob, member.advantage);
      weight += member.weight;
      slope += member.weight * correction * term.slope;
      metrics.loss += member.weight * correction * term.value;
      metrics.clipped += term.clipped ? 1 : 0;
      metrics.corrected += corrected ? 1 : 0;
    }
    const LossTerm kl =
        loss.kl > 0 ? PolicyLoss::divergence_term(logprob, sequence.reference[token]) : LossTerm();
    gradients.logprobs[token] = static_cast<float>(slope + loss.kl * weight * kl.slope);
    gradients.entropies[token] = static_cast<float>(-loss.entropy * weight);

    const double room = -std::expm1(logprob);
    metrics.policy_share += std::abs(slope) * room;
    metrics.kl_share += std::abs(loss.kl * weight * kl.slope) * room;
    metrics.kl += weight * kl.value;
    metrics.entropy += weight * scores.entropies[token];
    metrics.logprob_gap = std::max(metrics.logprob_gap, std::abs(gap));
  }
}

GrpoMetrics PolicyBatch::gradients() {
  const PolicyLoss& loss = options_.loss;
  if (loss.episode_ratio) {
    measure_split_episodes();
  }
  GrpoMetrics metrics = counts_;
  const auto terms_from = [&](size_t first) {
    return [&, first](size_t index, TargetScores scores, TargetGradients gradients) {
      add_terms(first + index, scores, gradients, metrics);
    };
  };
  const std::span<const Example> examples(examples_);
  trainer_->compute_gradients(examples.first(with_gradient_), options_.temperature, terms_from(0),
                              loss.entropy != 0);
  visit_scores(trainer_->model(), examples.subspan(with_gradient_),
               trainer_->scoring(options_.temperature), nullptr, terms_from(with_gradient_));

  metrics.loss += loss.kl * metrics.kl - loss.entropy * metrics.entropy;
  metrics.entropy_share = std::abs(loss.entropy) * metrics.entropy;
  const double pull = metrics.policy_share + metrics.kl_share + metrics.entropy_share;
  for (double* share : {&metrics.policy_share, &metrics.kl_share, &metrics.entropy_share}) {
    *share = fraction(*share, pull);
  }
  double weight = 0;
  for (const Member& member : members_) {
    weight += member.weight * static_cast<double>(member.tokens);
  }
  metrics.kl = fraction(metrics.kl, weight);
  metrics.entropy = fraction(metrics.entropy, weight);
  metrics.clipped = fraction(metrics.clipped, static_cast<double>(metrics.tokens));
  metrics.corrected = fraction(metrics.corrected, static_cast<double>(metrics.tokens));
  return metrics;
}

GrpoMetrics PolicyBatch::step(float learning_rate) {
  GrpoMetrics metrics = gradients();
  metrics.gradient_norm = trainer_->update(learning_rate);
  return metrics;
}

GrpoMetrics grpo_step(Trainer& trainer, std::span<const Group> groups, float learning_rate,
                      const GrpoOptions& options) {
  return PolicyBatch(trainer, groups, options).step(learning_rate);
}

}  // namespace nybble
