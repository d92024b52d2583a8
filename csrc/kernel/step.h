// The step loop: everything that one launch does. The platform's Worker and project() must be declared first.
#pragma once

#include "kernel/draft_model.h"
#include "kernel/lookup.h"
#include "kernel/verify.h"

namespace mk {

MK_INLINE void take_seats(Worker& worker) {
  const Launch& launch = worker.launch;
  Schedule& schedule = worker.schedule();
  worker.each(launch.request_count, [&](int index) {
    const Request& request = launch.requests[index];
    Seat& seat = schedule.seats[index];
    seat.live = true, seat.length = request.length, seat.cursor = 0;
    seat.computed[kTarget] = request.computed[kTarget];
    seat.computed[kDraft] = greater(request.computed[kDraft], worker.model<kDraft>().shape().first_position());
    seat.tail[0].token = peek(request.text + request.tokens_at + request.length - 1);
    for (int kind = 0; kind < kLookupKinds; ++kind) seat.chances[kind] = lookup_prior(kind);
  });
  amend(worker, [&](Schedule& schedule) {
    schedule.live = launch.request_count;
    schedule.experience = *launch.workspace.experience;
    schedule.experience.start_launch();
    for (int role = 0; role < kRoles; ++role) schedule.passes[role] = schedule.rows_to_empty[role] = 0;
  });
}

// A drafter fills in Seat::tail after the firm guesses. Lookup carries on from each guess of the draft model.
MK_INLINE void draft(Worker& worker) {
  constexpr int kMostPasses = 12;  // a model that is far behind catches up over several steps
  for (int passes = 0;; ++passes) {
    for (int index = 0; index < worker.launch.request_count && !worker.failing(); ++index)
      if (worker.schedule().seats[index].wants_lookup) look_up(worker, index);
    if (!worker.launch.instances[kDraft].shape.layers || passes == kMostPasses || worker.agreed != kFine) return;
    if constexpr (kMayHaveDraft)
      if (!run_draft_model(worker)) return;
  }
}

// Takes the rows that no token was sampled from, which are those of prompts.
MK_INLINE void advance_prompts(Worker& worker, Schedule& schedule) {
  for (int index = 0; index < schedule.run_count; ++index) {
    const Run& run = schedule.runs[index];
    Seat& seat = schedule.seats[run.request];
    if (run.samples) continue;
    seat.computed[kTarget] += run.rows;
    if (seat.computed[kTarget] == seat.length) dismiss(worker, run.request, kFine);  // it wanted only logits
  }
}

MK_INLINE void step(Worker& worker) {
  const Schedule& schedule = worker.schedule();
  worker.mark(kPlanning);
  amend(worker, [&](Schedule& schedule) { deal_known_rows(worker.launch, schedule); });
  if (schedule.drafting) draft(worker);
  if (worker.failing()) return;
  amend(worker, [&](Schedule& schedule) { plan_target_pass(worker.launch, schedule); });
  run_and_sample(
      worker, worker.model<kTarget>(), [&](const Run& run) MK_LAMBDA { verify(worker, run); },
      [&](Schedule& schedule) { advance_prompts(worker, schedule); });
}

MK_INLINE void run_requests(Worker& worker) {
  take_seats(worker);
  while (worker.schedule().live && worker.agreed == kFine) step(worker);
  worker.mark(kPlanning);
  worker.watchdog.testify(ranks(worker));
  amend(worker, [&](Schedule& schedule) {
    // After a stall, another worker may not have read it yet.
    if (speaks(worker) && !worker.failing()) *worker.launch.workspace.experience = schedule.experience;
    for (int index = 0; index < worker.launch.request_count; ++index)
      if (schedule.seats[index].live) dismiss(worker, index, worker.agreed);
  });
}

}  // namespace mk
