// The profile from inside the kernel. The platform's memory and clock verbs, and kMayProfile, must be declared first.
#pragma once

#include "kernel/launch.h"

namespace mk {

// Strictly, units of 1,024 nanoseconds.
MK_INLINE u32 microseconds() { return u32(nanoseconds() >> 10); }

enum Wait : int { kForWeights, kForActivations };

// One for each thread. Unless the kernel is compiled for a profile, nothing of it is left.
class Stopwatch {
 public:
  MK_INLINE explicit Stopwatch(bool on) : on_(on) {}
  MK_INLINE bool on() const { return kMayProfile && on_; }

  // Counts the time of body() as a wait. Waits of the same kind inside it are not counted again.
  template <Wait kWait, class Body>
  MK_INLINE void during(Body body) {
    const u32 before = on() ? waited_[kWait] - u32(nanoseconds()) : 0;
    body();
    if (on()) waited_[kWait] = before + u32(nanoseconds());
  }
  MK_INLINE void add_wait_for_weights(u32 nanoseconds) { waited_[kForWeights] += nanoseconds; }

  // Each track has one thread that `writes`.
  MK_INLINE void stamp(const Trace& trace, int track, bool writes, int place) {
    if (!on() || count_ == trace.capacity || place == place_) return;
    if (writes)
      store4(trace.stamps + u64(track) * trace.capacity + count_,
             {{u32(place), u32(nanoseconds()), waited_[kForWeights], waited_[kForActivations]}});
    ++count_, place_ = place;
  }

 private:
  bool on_;
  int count_ = 0;
  int place_ = 0;
  u32 waited_[2] = {};
};

}  // namespace mk
