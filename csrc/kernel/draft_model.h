// The drafter that runs a smaller model. It samples with the request's own noise, so where the two models nearly agree
// on the probabilities, they agree on the token.
//
// It is asked only where it is expected to beat lookup by more than its pass costs, and may fall behind meanwhile.
#pragma once

#include "kernel/pass.h"
#include "kernel/planner.h"

namespace mk {

// What it costs to have the model make a guess, and to verify it.
MK_INLINE float price_of_guess(const Request& request, const Schedule& schedule, const Seat& seat, int depth,
                               bool fuses) {
  constexpr int kHorizon = 256;  // tokens over which catching up must pay for itself
  const Experience& experience = schedule.experience;
  const int behind = seat.length - 1 - seat.computed[kDraft];
  const float catching_up = greater(behind, 0) * experience.cost(kDraft, kMaxRows) / kMaxRows;
  const int rows = lesser(schedule.known_rows + depth * schedule.drafting, kMaxRows - 1);
  const int passes = fuses ? depth + 1 + lesser(behind, 0) : 1;
  return passes * experience.cost(kDraft, schedule.drafting) / schedule.drafting +
         catching_up / lesser(kHorizon, request.end - seat.length) +
         greater(experience.cost(kTarget, rows + 1) - experience.cost(kTarget, rows), 0.f);
}

// Whether the model should make one of the seat's guesses. If so, those before that one become firm.
MK_INLINE bool consults_model(const Request& request, const Schedule& schedule, Seat& seat, bool fuses) {
  // A right guess also opens the way for those after it.
  const float agreement = schedule.experience.agreement(),
              follow_on = lesser(1 + 4.5f * agreement * agreement * agreement, 2.3f);
  // The faster tokens already come, the less time one more saves.
  float worth = follow_on * (token_worth(schedule) + lesser(token_worth(schedule), schedule.experience.pace())) / 2;
  for (int depth = 0; depth < ceil_div(seat.depth, schedule.drafting) && worth > 0; ++depth) {
    const float chance = schedule.chance(seat, seat.tail[depth + 1]);
    const float gain = worth * (agreement - chance);
    if (depth >= seat.firm && gain > price_of_guess(request, schedule, seat, depth, fuses)) {
      seat.firm = depth;
      return true;
    }
    worth *= chance;
  }
  return false;
}

MK_INLINE void plan_draft_pass(const Launch& launch, Schedule& schedule, bool fuses) {
  schedule.clear_runs();
  for (int index = 0; index < launch.request_count; ++index) {
    Seat& seat = schedule.seats[index];
    seat.wants_lookup = false;
    if (schedule.row_count == kMaxRows || !consults_model(launch.requests[index], schedule, seat, fuses)) continue;
    const int end = seat.length + seat.firm;
    // A multi-token head's row needs the hidden state before it, so among the guesses it takes one row a pass.
    const int reach = fuses ? greater(seat.length, seat.computed[kDraft] + 1) : end;
    schedule.add_run(launch, kDraft, index, lesser(reach - seat.computed[kDraft], kMaxRows - schedule.row_count),
                     end - 1);
  }
}

MK_INLINE void add_model_guess(Seat& seat, const Draw& draw) {
  Guess& guess = seat.tail[++seat.firm];
  // The buckets start at 0, 1/4, 1/2, 1, 1.5, 2, 3 and 4.
  const float margin = draw.noisy - draw.runner_up;
  const int bucket = int(lesser(lesser(4 * margin, 2 * margin + 1), lesser(margin + 3, kMarginKinds - 1.f)));
  const bool seconded = guess.kind != kNoGuess && guess.token == draw.rank.token;
  guess = {draw.rank.token, kLookupKinds + seconded * kMarginKinds + bucket};
  seat.wants_lookup = seat.firm < kMaxRows - 1;
}

// Runs one pass of the model for the requests that it would help. Returns false if there are none.
MK_INLINE bool run_draft_model(Worker& worker) {
  const Schedule& schedule = worker.schedule();
  const auto model = worker.model<kDraft>();
  amend(worker, [&](Schedule& schedule) { plan_draft_pass(worker.launch, schedule, model.shape().fuses); });
  if (schedule.run_count == 0) return false;
  const auto guess = [&](const Run& run) MK_LAMBDA {
    const Choice choice = sample(worker, logits_of(worker, model, run.first_row + run.rows - 1));
    if (!worker.failing())
      amend(worker, [&](Schedule& schedule) { add_model_guess(schedule.seats[run.request], choice.draw); });
  };
  run_and_sample(worker, model, guess, [](Schedule& schedule) {
    for (int index = 0; index < schedule.run_count; ++index)
      schedule.seats[schedule.runs[index].request].computed[kDraft] += schedule.runs[index].rows;
  });
  return !worker.failing();
}

}  // namespace mk
