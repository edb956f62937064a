// One step of the runner, from a plan to its tokens.

#include <algorithm>
#include <utility>

#include "engine/routes.h"
#include "engine/runner.h"
#include "engine/turns.h"

namespace nybble {
namespace {

constexpr const char* kNotFinite =
    "the model's logits are not finite: its weights or its adapter's are damaged";

/// A prompt's logits take about 256 MiB at a time.
int64_t scoring_chunk(int64_t vocabulary) {
  return std::max<int64_t>((int64_t{1} << 26) / vocabulary, 1);
}

/// How many of a part's draws stand: those up to the first that is not the draft after its row.
int64_t standing_draws(const Part& part, const Job& job, const ScoreSheet& sheet) {
  int64_t count = 1;
  while (count < part.draws && !job.request.constrained &&
         sheet.token(part.first_draw + count - 1) == job.drafts[count - 1]) {
    ++count;
  }
  return count;
}

}  // namespace

bool Runner::step() {
  std::vector<Work> plan;
  masks_due_.clear();
  try {
    plan = scheduler_.plan();
    return run(plan);
  } catch (const std::exception& error) {
    recover(plan, error.what());
  }
  return true;
}

void Runner::settle() {
  try {
    land();
  } catch (const std::exception& error) {
    recover({}, error.what());
  }
}

std::vector<const Job*> Runner::start(std::span<const Work> plan) {
  std::vector<const Job*> jobs;
  for (const Work& work : plan) {
    Job& job = jobs_.at(work.id);
    if (job.cached_tokens < 0) {
      job.cached_tokens = work.first_position;
      totals_.cached_tokens += job.cached_tokens;
      totals_.prompt_tokens += job.prompt_size();
    }
    jobs.push_back(&job);
  }
  ++totals_.steps;
  return jobs;
}

bool Runner::run(std::span<const Work> plan) {
  const bool busy = !plan.empty() || !flight_.ids.empty();
  if (plan.empty()) {
    land();
    return take_turns(*model_, cache_, adapters_, nullptr, busy, {});
  }
  const Step step(plan, start(plan),
                  {.draft_steps = options_.draft_steps,
                   .lookahead = Speculator::lookahead(options_.draft_steps),
                   .scratch_pages = scratch_pages_,
                   .sources = std::ssize(flight_.ids)});
  return take_turns(*model_, cache_, adapters_, &step, busy, [&] { run(step); });
}

void Runner::run(const Step& step) {
  RouteRecorder recorder;
  const States states = forward(step, recorder);
  land();  // from here on, a part's request may have finished

  if (step.wants_routes()) {
    keep_routes(step, recorder);
  }
  for (size_t index = 0; index < step.parts().size() && !step.decodes(); ++index) {
    score_prompt(step.parts()[index], step.segments()[index], states.hidden);
  }
  if (speculator_) {
    verify(step, states);
  } else if (step.draws() > 0) {
    send_off(step, draw(step, states.logits));
  }
  if (!*options_.overlap) {
    land();
  }
}

Runner::States Runner::forward(const Step& step, RouteRecorder& recorder) {
  if (step.decodes()) {
    return {.logits = decoder_.logits(step, flight_.tokens)};
  }
  Backend& backend = model_->backend();
  Context ctx = model_->context();
  ctx.observer = step.wants_routes() ? &recorder : nullptr;
  const Batch batch = step.pack(backend, cache_, flight_.tokens);
  Adapters adapters = step.adapters(batch);
  const Var hidden = model_->forward(ctx, batch, adapters);
  if (step.wants_routes()) {
    recorder.gather(model_->shard().tensor, batch.tokens.size());
  }
  if (step.draws() == 0) {
    return {hidden.value};
  }

  Var drawn = hidden;
  adapters = adapters.of_rows(backend, batch.outputs);
  if (const auto outputs = step.drawn_outputs(); !outputs.empty()) {
    const Tensor rows = backend.upload(std::vector(outputs.begin(), outputs.end()));
    drawn = take_rows(ctx, hidden, rows);
    adapters = adapters.of_rows(backend, rows);
  }
  return {hidden.value, model_->logits(ctx, drawn, adapters).value};
}

void Runner::keep_routes(const Step& step, RouteRecorder& recorder) {
  recorder.read(model_->backend());
  for (size_t index = 0; index < step.parts().size(); ++index) {
    const Part& part = step.parts()[index];
    const int64_t position = step.segments()[index].first_position;
    Job* job = find(part.id);
    if (job != nullptr && job->request.routed_experts) {
      recorder.copy(part.first_row, part.rows, position, job->routes);
    }
    if (job != nullptr && job->request.selected_keys) {
      recorder.copy_keys(model_->backend(), model_->config(), part.first_row, part.rows, position,
                         job->keys);
    }
  }
}

void Runner::score_prompt(const Part& part, const Segment& segment, const Tensor& hidden) {
  Job* job = find(part.id);
  if (job == nullptr) {
    return;
  }
  Backend& backend = model_->backend();
  const int64_t vocabulary = model_->config().vocabulary;
  const LogprobOptions& options = job->request.logprobs;
  // The state at one position scores the token at the next.
  const int64_t end_position = segment.first_position + part.rows;
  const int64_t end = std::min(end_position + 1, job->prompt_size());
  for (int64_t first = job->unscored(); first < end; first = job->unscored()) {
    const int64_t count = std::min(end - first, scoring_chunk(vocabulary));
    const int64_t output = part.first_output + part.outputs - (end_position - (first - 1));
    const Var logits =
        model_->logits(model_->context(), {hidden.row_range(output, count)}, job->factors());
    ScoreSheet sheet(backend, std::vector(count, ScoreSheet::Row{1, &options}), vocabulary);
    backend.write(&job->request.prompt[first], sheet.tokens());
    sheet.score(logits.value);
    sheet.wait();
    for (int64_t row = 0; row < count; ++row) {
      if (!sheet.append(row, options, job->prompt)) {
        job->damaged = true;
        return;
      }
    }
  }
}

ScoreSheet Runner::draw(const Step& step, const Tensor& logits) {
  std::vector<Draw> draws(step.draws());
  std::vector<ScoreSheet::Row> rows(step.draws());
  for (const Part& part : step.parts()) {
    const Job* job = find(part.id);
    for (int64_t ahead = 0; job != nullptr && ahead < part.draws; ++ahead) {
      draws[part.first_draw + ahead] = job->draw(ahead);
      rows[part.first_draw + ahead] = job->sheet_row();
    }
    if (job != nullptr && job->request.constrained && part.draws > 0) {
      scheduler_.set_held(part.id, true);
    }
  }
  ScoreSheet sheet(model_->backend(), rows, logits.cols());
  draw_tokens(model_->backend(), logits, draws, sheet.tokens());
  sheet.score(logits);
  return sheet;
}

void Runner::send_off(const Step& step, ScoreSheet sheet) {
  flight_.tokens = sheet.tokens();
  flight_.sheet = std::move(sheet);
  for (const Part& part : step.parts()) {
    if (part.draws == 0) {
      continue;
    }
    flight_.ids.push_back(part.id);
    if (Job* job = find(part.id); job != nullptr && job->generated + 1 < job->limit) {
      job->source = part.first_draw;
      scheduler_.expect(part.id);
    }
  }
}

/// The drafter needs to know which tokens stand, so here the host waits for the step's own draws.
/// No request has finished since the plan, as only drafts have landed.
void Runner::verify(const Step& step, const States& states) {
  std::optional<ScoreSheet> sheet;
  if (step.draws() > 0) {
    sheet = draw(step, states.logits);
    sheet->wait();
  }

  std::vector<DraftSource> sources;
  std::vector<int64_t> standing;
  for (const Part& part : step.parts()) {
    const Segment& segment = step.segments()[sources.size()];
    const Job* job = find(part.id);
    DraftSource& source = sources.emplace_back(DraftSource{segment});
    if (job != nullptr) {
      const auto known =
          scheduler_.tokens(part.id).subspan(segment.first_position + 1, part.rows - part.draws);
      source.next.assign(known.begin(), known.end());
      source.sampling = &job->request.sampling;
    }
    for (int64_t row = 0; row < part.draws; ++row) {
      source.next.push_back(sheet->token(part.first_draw + row));
    }
    standing.push_back(job != nullptr && part.draws > 0 ? standing_draws(part, *job, *sheet) : 1);
    source.last = part.draws > 0 ? part.rows - part.draws + standing.back() - 1 : -1;
  }
  propose(step, sources, states.hidden);

  for (size_t index = 0; index < standing.size(); ++index) {
    const Part& part = step.parts()[index];
    Job* job = find(part.id);
    if (job == nullptr || part.draws == 0) {
      continue;
    }
    if (part.draws > 1 && job->generated > 0 && !job->request.constrained) {
      for (DraftCounts* counts : {&job->draft_counts, &totals_.drafts}) {
        ++counts->verifications;
        counts->drafted += part.draws - 1;
        counts->accepted += standing[index] - 1;
      }
    }
    deliver(part.id, *sheet, part.first_draw, standing[index]);
  }
}

void Runner::propose(const Step& step, std::span<const DraftSource> sources, const Tensor& hidden) {
  Tensor drafts;
  if (step.decodes()) {
    drafts = decoder_.drafts(sources);
  } else {
    Speculator::Inputs inputs;
    speculator_->pack(sources, 0, inputs);
    drafts = speculator_->propose(inputs, hidden);
  }
  if (step.draws() == 0) {
    return;
  }
  flight_ = {.tokens = drafts, .drafts = model_->backend().start_read(drafts)};
  for (const Part& part : step.parts()) {
    if (part.draws == 0) {
      continue;
    }
    if (Job* job = find(part.id); job != nullptr) {
      job->source = static_cast<int32_t>(flight_.ids.size());
    }
    flight_.ids.push_back(part.id);
  }
}

void Runner::land() {
  std::vector<Token> drafts;
  if (flight_.sheet) {
    flight_.sheet->wait();
  } else if (flight_.drafts) {
    drafts.resize(flight_.tokens.size());
    flight_.drafts(drafts.data());
  }
  const Flight flight = std::exchange(flight_, {});
  const int64_t columns = std::ssize(flight.ids);
  for (int64_t column = 0; column < columns; ++column) {
    Job* job = find(flight.ids[column]);
    if (job == nullptr) {
      continue;
    }
    job->source = -1;
    for (int64_t draft = 0; draft < std::ssize(job->drafts); ++draft) {
      job->drafts[draft] = drafts[draft * columns + column];
    }
    if (flight.sheet) {
      deliver(flight.ids[column], *flight.sheet, column, 1);
    }
  }
}

void Runner::deliver(int64_t id, const ScoreSheet& sheet, int64_t first, int64_t count) {
  Job& job = jobs_.at(id);
  Event event{.id = id,
              .prompt = std::exchange(job.prompt, {}),
              .finish = job.limit == 0 ? Finish::length : Finish::none};
  for (int64_t row = first; row < first + count && event.finish == Finish::none; ++row) {
    job.damaged = job.damaged || !sheet.append(row, job.request.logprobs, event);
    if (job.damaged) {
      break;
    }
    const Token token = sheet.token(row);
    event.finish = job.count(token);
    if (row + 1 < first + count) {
      scheduler_.accept(id, token);
    } else {
      scheduler_.append(id, token);
    }
  }
  if (job.damaged) {
    event.finish = Finish::error;
    event.error = kNotFinite;
  }
  if (job.request.constrained) {
    job.mask.clear();
    scheduler_.set_held(id, true);
    masks_due_.push_back(id);
  }
  emit(std::move(event));
}

}  // namespace nybble
