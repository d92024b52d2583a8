// Deals out the rows of a step: one to each request, then to prompts, then to the guesses that pay for theirs.
//
// A guess pays if the time it is expected to save is more than it adds. One thread of each worker runs all of this.
// Loops start at an opaque zero, or a GPU would hold their first addresses in registers from one step to the next.
#pragma once

#include "kernel/schedule.h"

namespace mk {

// Below this, a row is not tried even if the clock says that it is free.
constexpr float kLeastChance = 0.005f;

MK_INLINE void deal_known_rows(const Launch& launch, Schedule& schedule) {
  int spare = greater(launch.max_rows - schedule.live, 0);
  schedule.known_rows = schedule.drafting = 0;
  MK_KEEP_LOOP
  for (int index = opaque(0); index < launch.request_count; ++index) {
    Seat& seat = schedule.seats[index];
    if (!seat.live) continue;
    seat.rows = lesser(1 + spare, seat.length - seat.computed[kTarget]);
    spare -= seat.rows - 1, schedule.known_rows += seat.rows;
  }
  MK_KEEP_LOOP
  for (int index = opaque(0); index < launch.request_count; ++index) {
    const Request& request = launch.requests[index];
    Seat& seat = schedule.seats[index];
    // Nothing delays a launch's first token.
    const bool drafts = seat.live && request.speculates && seat.length > request.length;
    seat.depth = drafts ? lesser(spare, request.end - seat.length - 1) : 0;
    seat.firm = 0, seat.survival = 1, seat.wants_lookup = seat.depth > 0;
    seat.tail[1].kind = kNoGuess;
    schedule.drafting += seat.depth > 0;
  }
}

// The time that one right guess saves: its request's share of a step.
MK_INLINE float token_worth(const Schedule& schedule) {
  return schedule.experience.cost(kTarget, schedule.known_rows) / schedule.live;
}

// Takes guesses likeliest first, and keeps as many as gain the most.
MK_INLINE void deal_guessed_rows(const Launch& launch, Schedule& schedule) {
  const float worth = token_worth(schedule), plain = schedule.experience.cost(kTarget, schedule.known_rows);
  float saved = 0, best_gain = 0;
  int taken = 0, kept = 0;
  u32 takers = 0;  // a stack of seats, four bits each
  while (schedule.known_rows + taken < launch.max_rows) {
    int taker = -1;
    float survival = kLeastChance;
    MK_KEEP_LOOP
    for (int index = opaque(0); index < launch.request_count; ++index) {
      const Seat& seat = schedule.seats[index];
      if (seat.depth == 0 || seat.rows > seat.depth) continue;
      const float next = seat.survival * schedule.chance(seat, seat.tail[seat.rows]);
      if (next > survival) survival = next, taker = index;
    }
    if (taker < 0) break;
    schedule.seats[taker].survival = survival, ++schedule.seats[taker].rows;
    takers = takers << 4 | taker, ++taken, saved += survival * worth;
    const float gain = saved - (schedule.experience.cost(kTarget, schedule.known_rows + taken) - plain);
    if (gain > best_gain) best_gain = gain, kept = taken;
  }
  for (; taken > kept; --taken, takers >>= 4) --schedule.seats[takers & 15].rows;
}

MK_INLINE bool screen_serves(const Launch& launch, const Schedule& schedule) {
  bool serves = schedule.samples && schedule.row_count <= launch.screened_rows && schedule.experience.screen_pays();
  MK_KEEP_LOOP
  for (int index = 0; index < schedule.run_count; ++index)
    serves &= launch.requests[schedule.runs[index].request].may_screen();
  return serves;
}

MK_INLINE void plan_target_pass(const Launch& launch, Schedule& schedule) {
  if (schedule.drafting) deal_guessed_rows(launch, schedule);
  schedule.clear_runs();
  MK_KEEP_LOOP
  for (int index = opaque(0); index < launch.request_count; ++index)
    if (const Seat& seat = schedule.seats[index]; seat.live)
      schedule.add_run(launch, kTarget, index, seat.rows, seat.length - 1);
  schedule.experience.forget_rescoring();
  if (screen_serves(launch, schedule)) schedule.head = kScreen;
}

}  // namespace mk
