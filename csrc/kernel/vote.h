// The only synchronisation of all workers, and the only release and acquire. It ends every pass, and so orders the
// pass's KV writes and emptied mailboxes before the next pass.
#pragma once

#include "kernel/launch.h"

namespace mk {

// One thread of all talks to the host.
MK_INLINE bool speaks(const Worker& worker) { return worker.index == 0 && worker.first_thread(); }

// Changes the schedule, in one thread, while no other reads it.
template <class Body>
MK_INLINE void amend(Worker& worker, Body body) {
  worker.synchronize();
  if (worker.first_thread()) body(worker.schedule());
  worker.synchronize();
}

// Returns the merge of every thread's ballot, with the same bits in every thread of every worker.
//
// A Ballot has kBallotWords words, none of which is ever kEmpty; a `verdict`; a default value that merges as nothing;
// and a commutative merge().
//
// Three boxes take turns. Having seen all of vote n-1, a worker knows that nobody still reads vote n-2, so it empties
// its slot there for vote n+1.
template <class Ballot>
MK_INLINE Ballot vote(Worker& worker, Ballot mine) {
  struct Halves {
    Words at[2];
  };
  const int workers = worker.launch.workers;
  const auto slot = [&](int box, int voter) {
    return worker.launch.workspace.ballots + (box * workers + voter) * kBallotWords;
  };
  const int box = worker.ballot_box;
  worker.ballot_box = box + 1 == kBallotBoxes ? 0 : box + 1;
  worker.enter(worker.model<kTarget>().shape().place(0, kVote));

  mine.verdict = worker.watchdog.gave_up() ? kStalled : worker.verdict;
  const Halves cast = bit_cast<Halves>(worker.reduce(mine));
  if (worker.first_thread()) {
    for (int i = 0; i < 2; ++i) store4(slot(worker.ballot_box, worker.index) + 4 * i, empty_words());
    release_fence();
    for (int i = 0; i < 2; ++i) post4(slot(box, worker.index) + 4 * i, cast.at[i]);
  }

  Ballot counted;
  worker.each(workers, [&](int voter) {
    Halves got = {{{{kEmpty}}, {{kEmpty}}}};
    worker.watchdog.receive(got.at, [&](int i) { return slot(box, voter) + 4 * i; });
    acquire_fence();
    counted.merge(bit_cast<Ballot>(got));
  });
  if (worker.watchdog.gave_up()) counted.verdict = kStalled;
  counted = worker.reduce(counted);
  worker.agreed = worker.verdict = counted.verdict;
  return counted;
}

}  // namespace mk
