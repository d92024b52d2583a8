// The threads of a prefill kernel. A gang is a warp. The vendor's Unit must be declared first.
#pragma once

#include "kernel/chore.h"
#include "platform/gpu/lanes.h"

namespace mk {

constexpr int kCrewThreads = 256;  // in a block
constexpr int kCrewBlocks = 3;     // on a multiprocessor

template <Role kRole>
class Crew {
 public:
  static constexpr Shape kWidest = model_shape(kRole);
  static constexpr int kMatrixRows = 1;  // which spreads a recurrent layer over the whole card

  MK_INLINE Crew() : thread_(block_index() * kCrewThreads + thread_index()), threads_(block_count() * kCrewThreads) {}

  static MK_INLINE constexpr Shape shape() { return model_shape(kRole); }

  template <class Body>
  MK_INLINE void each_thread(int count, Body body) const {
    for (int i = thread_; i < count; i += threads_) body(i);
  }
  template <class Body>
  MK_INLINE void each_team(int count, Body body) const {
    Team<kRole>::each(thread_, threads_, count, body);
  }
  template <int kSize, class Body>
  MK_INLINE void each_squad(int count, Body body) const {
    Squad<kSize>::each(thread_, threads_, count, body);
  }
  template <class Body>
  MK_INLINE void each_gang(int count, Body body) const {
    for (int i = thread_ / kLanes; i < count; i += threads_ / kLanes) body(i);
  }

  // The rest is for the body of each_gang().

  template <class Body>
  MK_INLINE void each_member(int count, Body body) const {
    for (int i = lane(); i < count; i += kLanes) body(i);
  }
  MK_INLINE float sum(float part) const { return lane_sum<kLanes>(part); }
  MK_INLINE void synchronize() const { sync_warp(); }

  // Calls visit(output, column, evens, odds, group's scale) once for each eight columns of each output.
  template <class Visit>
  MK_INLINE void decode_unit(Format format, const u8* unit, Visit visit) const {
    with_format<kWidest.formats>(format, [&]<Format kFormat>() {
      Unit<kFormat> mine;
      mine.load(unit, lane(), FromMemory{});
      mine.decode(lane(), [&](int output, int column, Words pairs, float scale) {
        constexpr bool kHalves = kFormat == Format::kFloat16;
        visit(output, column, kHalves ? quad_of([&](int i) { return low_float16(pairs[i]); }) : evens(pairs),
              kHalves ? quad_of([&](int i) { return high_float16(pairs[i]); }) : odds(pairs), scale);
      });
    });
  }

 private:
  MK_INLINE int lane() const { return thread_ % kLanes; }

  u32 thread_;
  u32 threads_;
};

}  // namespace mk
