// The drafter that costs no pass: it finds the place in the request's text that looks most like the present, and
// guesses that the same tokens follow.
//
// A match may have holes, so a copy goes on past a renamed word, or a wrong token in a prediction. Of places that
// match about equally, the one just after the last copy wins, so a repeated line does not derail it.
#pragma once

#include "kernel/vote.h"

namespace mk {

struct Match {
  static constexpr float kDecay = 0.75f;  // each token counts this much of the one after it

  float rank = 0;
  int source = 0;      // the index in the text of the token to guess; 0 if there is none
  float likeness = 0;  // of the last kGapLength tokens: from 0 to 4
  int run = 0;         // how many of them match without a hole
  u32 unused[3] = {};
  u32 verdict = kFine;

  MK_INLINE float score() const { return likeness + quotient(4.f * run, run + 1.5f); }  // from 0 to 8
  MK_INLINE int kind() const { return lesser(int(2 * score()), kLookupKinds - 1); }
  MK_INLINE void extend() { likeness = madd(likeness, kDecay, 1), ++run; }

  MK_INLINE void merge(const Match& other) {
    if (other.rank > rank || (other.rank == rank && other.source < source))
      rank = other.rank, source = other.source, likeness = other.likeness, run = other.run;
    verdict = lesser(verdict, other.verdict);
  }
};

MK_INLINE Match match_at(const u32* text, int source, const int* recent, int cursor) {
  const auto same = [&](int back) { return int(peek(text + source - 1 - back)) == recent[back]; };
  if (!(int(same(0)) | same(1) | same(2))) return {};
  Match match{.source = source};
  MK_UNROLL
  for (int back = kGapLength - 1; back >= 0; --back) {
    const bool holds = same(back);
    match.likeness = madd(match.likeness, Match::kDecay, holds), match.run = holds ? match.run + 1 : 0;
  }
  constexpr u32 kCursorReach = 32;
  const u32 past_cursor = lesser(u32(source - cursor), kCursorReach);
  match.rank = match.score() + (kCursorReach - past_cursor) * (1.f / kCursorReach);
  return int(peek(text + source)) == kGap ? Match{} : match;
}

// Replaces the seat's guesses after the firm ones. The workers share the search.
MK_LARGE void look_up(Worker& worker, int index) {
  const Request& request = worker.launch.requests[index];
  Schedule& schedule = worker.schedule();
  Seat& seat = schedule.seats[index];
  const int next = seat.length + seat.firm, cursor = seat.cursor;
  worker.mark(kLookingUp);
  worker.each(kGapLength, [&](int back) { schedule.recent[back] = seat.token(request, next - 1 - back); });
  worker.synchronize();

  const int sources = request.tokens_at + seat.length - kGapLength;
  const int share = ceil_div(sources, worker.launch.workers), first = worker.index * share;
  Match best;
  worker.each(lesser(share, sources - first),
              [&](int i) { best.merge(match_at(request.text, kGapLength + first + i, schedule.recent, cursor)); });
  best = vote(worker, best);
  if (failed(best.verdict)) return;

  worker.each(kMaxRows - 1 - seat.firm, [&](int ahead) {
    // A source close behind repeats.
    const int source = best.source + u32(ahead) % (request.tokens_at + next - best.source);
    const int token = best.source ? seat.token(request, source - request.tokens_at) : kGap;
    Match then = best;
    for (int i = 0; i < ahead; ++i) then.extend();
    seat.tail[seat.firm + 1 + ahead] = {token, token == kGap ? kNoGuess : then.kind()};
  });
  constexpr int kCopying = 6;  // tokens in a row
  if (worker.first_thread() && best.run >= kCopying) seat.cursor = best.source;
  worker.synchronize();
}

}  // namespace mk
