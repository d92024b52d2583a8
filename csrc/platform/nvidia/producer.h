// Fills the ring on NVIDIA, with copies that pass through no register.
#pragma once

#include "platform/gpu/ring.h"

namespace mk {

// Slots prefetched into L2 while the ring is full.
constexpr int kPrefetched = tuning().bulk_copies ? 192 * 1024 / kSlotBytes : 0;

// With bulk copies one thread runs this. Without, the whole warp does, and every lane must make the same choices.
MK_INLINE void stream_weights(const Launch& launch, int lane) {
  constexpr bool kBulk = tuning().bulk_copies;
  if (kBulk && lane > 0) return;
  Shared& s = shared();
  const u64 policy = evict_first_policy();
  StreamCursor next, ahead;
  RingPosition write, oldest;
  int in_flight = 0, prefetched = 0;
  u32 last_request = 0;

  // Another worker's abort must not cut this short: shared memory has to outlive every copy into it.
  const auto land_oldest = [&] {
    Watchdog patient(launch);
    patient.wait<kForWeights, false>([&] { return s.full[oldest.slot].passed(oldest.phase); });
    oldest.advance(), --in_flight;
    return !patient.gave_up();
  };
  const auto prefetch_if_due = [&] {
    if (prefetched == kPrefetched || !ahead.ready() ||
        cycles() - last_request <= ahead.bytes() / tuning().bytes_per_cycle)
      return;
    prefetch_bulk(ahead.address(), ahead.bytes(), policy);
    ahead.advance(), ++prefetched;
    last_request = cycles();
  };

  for (;;) {
    await_consumers([&] { return next.ready(); });
    bool landed = true;
    while (landed && in_flight >= next.most_in_flight()) landed = land_oldest();
    await_consumers([&] {
      if (s.empty[write.slot].passed(write.phase ^ 1)) return true;
      if constexpr (kBulk) prefetch_if_due();
      return false;
    });
    const bool leaves = !landed || peek_shared(&s.finished);
    if (kBulk ? leaves : any_lane(leaves)) break;
    if constexpr (kBulk) {
      copy_bulk(s.ring[write.slot], next.address(), next.bytes(), &s.full[write.slot].word, policy);
    } else {
      constexpr int kWarpBytes = kLanes * sizeof(Words);
      const Words* from = reinterpret_cast<const Words*>(next.address()) + lane;
      Words* to = s.ring[write.slot] + lane;
      const auto copy = [&](int rounds) {
        MK_UNROLL
        for (int i = 0; i < rounds; ++i) copy_async(to + i * kLanes, from + i * kLanes);
        to += rounds * kLanes, from += rounds * kLanes;
      };
      int left = next.bytes() / kWarpBytes;
      MK_KEEP_LOOP
      for (; left >= 8; left -= 8) copy(8);
      MK_KEEP_LOOP
      for (; left > 0; --left) copy(1);
      if (lane * sizeof(Words) < next.bytes() % kWarpBytes) copy(1);
      arrive_after_copies(&s.full[write.slot].word);
    }
    next.advance(), write.advance(), ++in_flight;
    if (prefetched) {
      --prefetched;
    } else {
      ahead = next;
      last_request = cycles();
    }
  }
  while (in_flight) land_oldest();
}

}  // namespace mk
