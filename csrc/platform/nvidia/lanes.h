// Groups of lanes, and how they lie over KV blocks. The generated source defines model_shape(role) first.
#pragma once

#include "platform/nvidia/bf16.h"

#include "kernel/kv_cache.h"
#include "platform/nvidia/layout.h"

namespace mk {

constexpr int kLanes = 32;

MK_INLINE float shuffle_xor(float value, int distance) {
  return bit_cast<float>(shuffle_xor(bit_cast<u32>(value), distance));
}

// Sums over each aligned group of kSize lanes. All get the same bits.
template <int kSize>
MK_INLINE float lane_sum(float value) {
  MK_UNROLL
  for (int distance = 1; distance < kSize; distance *= 2) value += shuffle_xor(value, distance);
  return value;
}

constexpr int kTeamPieces = 1;

// The lanes that hold one attention head, a piece each.
template <Role kRole>
class Team {
 public:
  static constexpr int kSize = model_shape(kRole).cache_width() / 8;

  MK_INLINE constexpr int pieces() const { return 1; }
  MK_INLINE int piece(int) const { return member_; }
  MK_INLINE float sum(float part) const { return lane_sum<kSize>(part); }

  // Deals items to the teams of `threads` threads. Shuffles need the whole warp, so a spare team repeats the last item.
  template <class Body>
  static MK_INLINE void each(u32 thread, u32 threads, int count, Body body) {
    const int in_warp = thread % kLanes / kSize;
    MK_KEEP_LOOP
    for (int first = thread / kLanes * (kLanes / kSize); first < count; first += threads / kSize)
      body(Team(thread % kSize), lesser(first + in_warp, count - 1));
  }

 private:
  MK_INLINE explicit Team(int member) : member_(member) {}

  int member_;
};

MK_INLINE int piece_offset(const Shape& shape, bool value, int position, int piece) {
  return value * shape.block_bytes() / 2 +
         nvidia::piece_position(value, position, piece) * 8 * shape.cache_element_bytes();
}

MK_INLINE void store_piece(const Shape& shape, u8* block, bool value, int position, int piece, Words words) {
  u8* to = block + piece_offset(shape, value, position, piece);
  shape.fp8_cache ? store2(to, words[0], words[1]) : store4(to, words);
}

MK_INLINE Words load_piece(const Shape& shape, const u8* from, u64 policy) {
  return shape.fp8_cache ? load_history2(from, policy) : load_history4(from, policy);
}

MK_INLINE Words load_piece(const Shape& shape, const u8* block, bool value, int position, int piece) {
  return load_piece(shape, block + piece_offset(shape, value, position, piece), evict_first_policy());
}

}  // namespace mk
