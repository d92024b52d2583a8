// The weight stream. Weights do not depend on activations, so a warp of its own copies them into a ring in shared
// memory, ahead across stages, layers and passes.
#pragma once

#include "platform/nvidia/block.h"

namespace mk {

struct RingPosition {
  int slot = 0;
  u32 phase = 0;

  MK_INLINE void advance() {
    if (++slot == kSlots) slot = 0, phase ^= 1;
  }
};

// Walks the worker's weights a slot at a time, in the order in which project() consumes them.
class StreamCursor {
 public:
  // Whether the next slot is known. With one model, only a head needs a notice: the layers are always the same,
  // except that experts wait for their route.
  MK_INLINE bool ready() {
    while (tiles_left_ == 0) {
      if (kHasExperts && segment_ < segments_) {
        open_segment();
        continue;
      }
      const bool at_head = place_ == head_place(role_);
      if (at_head || (kMayHaveDraft && place_ == 0)) {
        const Notice notice(pass_);
        if (!notice.posted()) return false;
        role_ = notice.role();
        if (!at_head || notice.with_head()) open_matrix();
      } else {
        if (follows_routes(role_) && stage_at(role_, place_) == kExpertGateUp) {
          if (!barrier_passed(&shared().routed, route_parity_)) return false;
          route_parity_ ^= 1;
        }
        open_matrix();
      }
      pass_ += at_head, place_ = at_head ? 0 : place_ + 1;
    }
    return true;
  }

  MK_INLINE const u8* address() const { return address_; }
  MK_INLINE u32 bytes() const { return lesser(slot_bytes_, tile_left_); }

  MK_INLINE void advance() {
    const u32 taken = bytes();
    address_ += taken, tile_left_ -= taken;
    if (tile_left_ == 0) tile_left_ = tile_bytes_, --tiles_left_;
  }

 private:
  MK_INLINE void open_matrix() {
    const Stage stage = stage_at(role_, place_);
    const Span span = span_at(role_, place_, stage);
    if (span.count == 0) return;
    const Matrix& matrix = matrix_at(role_, place_);
    const int units = of_model(role_, [&](const Shape& shape) { return shape.units(stage); });
    MK_UNROLL
    for (int index = 0; index < kFormatCount; ++index) {
      const Format format = Format(index);
      if (kFormats >> index & 1 && (kFormats == 1u << index || format == matrix.format))
        slot_bytes_ = slot_bytes(format), tile_bytes_ = units * unit_bytes(format);
    }
    tile_left_ = tile_bytes_;
    if (!kHasExperts || !is_stacked(stage)) return open_span(matrix, span);
    experts_ = (*shared().route).count, segment_ = 0;
    segments_ = stage == kExpertDown ? ceil_div(span.count, kPickedTiles) * experts_
                                     : gate_up_share(role_, experts_).segments();
  }

  MK_INLINE void open_segment() {
    const Route& route = *shared().route;
    const int place = place_ - 1;
    Span span;
    if (stage_at(role_, place) == kExpertDown) {
      span = picked_tiles(shared().spans[role_][kExpertDown], segment_ / experts_);
      span.first += route.experts[segment_ % experts_] *
                    of_model(role_, [](const Shape& shape) { return shape.tiles(kExpertDown); });
    } else {
      span = gate_up_share(role_, experts_).segment(route, segment_);
    }
    open_span(matrix_at(role_, place), span), ++segment_;
  }

  MK_INLINE void open_span(const Matrix& matrix, Span span) {
    tiles_left_ = span.count;
    address_ = matrix.tiles + u64(span.first) * tile_bytes_;
  }

  u32 pass_ = 0;
  Role role_ = kTarget;
  int place_ = 0;  // the next to be opened
  int tiles_left_ = 0;
  u32 slot_bytes_ = 0;
  u32 tile_bytes_ = 0;
  u32 tile_left_ = 0;
  const u8* address_ = nullptr;

  // A stacked matrix is read in segments.
  u32 route_parity_ = 0;
  u32 experts_ = 0;
  u32 segments_ = 0;
  u32 segment_ = 0;
};

// With bulk copies one thread runs this. Without, the whole warp does, and every lane must make the same choices.
MK_INLINE void stream_weights(const Launch& launch, int lane) {
  constexpr bool kBulk = tuning().bulk_copies;
  Shared& s = shared();
  const u64 policy = evict_first_policy();
  StreamCursor next, ahead;
  RingPosition write, oldest;
  int in_flight = 0, prefetched = 0;
  u32 last_request = 0;

  // Another worker's abort must not cut this short: shared memory has to outlive every copy into it.
  const auto land_oldest = [&] {
    Watchdog patient(launch);
    patient.wait<false>([&] { return barrier_passed(&s.full[oldest.slot], oldest.phase); });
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
    const bool landed = in_flight < kInFlight || land_oldest();
    await_consumers([&] {
      if (barrier_passed(&s.empty[write.slot], write.phase ^ 1)) return true;
      if constexpr (kBulk) prefetch_if_due();
      return false;
    });
    const bool leaves = !landed || s.finished;
    if (kBulk ? leaves : any_lane(leaves)) break;
    if constexpr (kBulk) {
      copy_bulk(s.ring[write.slot], next.address(), next.bytes(), &s.full[write.slot], policy);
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
      arrive_after_copies(&s.full[write.slot]);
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

// A consumer thread's side of the ring. Freeing a slot takes a fence, which waits for all the thread's loads, so
// slots are freed several at a time.
class RingReader {
 public:
  MK_INLINE const u8* acquire(Watchdog& watchdog, int lane) {
    if (held_ == kMostHeld) release(lane);
    const int slot = position_.slot;
    watchdog.wait([&] { return barrier_passed(&shared().full[slot], position_.phase); });
    position_.advance(), ++held_;
    return reinterpret_cast<const u8*>(shared().ring[slot]);
  }

  MK_INLINE void release(int lane) {
    // Without this fence the next copy can overwrite a slot before this thread's loads from it have run.
    if constexpr (tuning().bulk_copies) fence_copies();
    sync_warp();
    const int slot = position_.slot - 1 - lane;
    if (lane < held_) barrier_arrive(&shared().empty[slot < 0 ? slot + kSlots : slot]);
    held_ = 0;
  }

 private:
  static constexpr int kMostHeld = greater(1, lesser(3, kSlots - kInFlight - 1));

  RingPosition position_;
  int held_ = 0;
};

}  // namespace mk
