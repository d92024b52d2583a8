// Groups of lanes, and how they lie over KV blocks. The generated source defines model_shape(role) first, and then
// the vendor describes its warps.
#pragma once

#include "kernel/kv_cache.h"

namespace mk {

constexpr bool kMayProfile = tuning().profiles;

MK_INLINE float shuffle_xor(float value, int distance) {
  return bit_cast<float>(shuffle_xor(bit_cast<u32>(value), distance));
}

MK_INLINE float shuffle(float value, int lane) { return bit_cast<float>(shuffle(bit_cast<u32>(value), lane)); }

// Sums over each aligned group of kSize lanes. All get the same bits.
template <int kSize>
MK_INLINE float lane_sum(float value) {
  MK_UNROLL
  for (int distance = 1; distance < kSize; distance *= 2) value += shuffle_xor(value, distance);
  return value;
}

// Combines the four lanes that share a row.
template <class Combine>
MK_INLINE float over_quarters(float own, Combine combine) {
  own = combine(own, shuffle_xor(own, kQuarterDistance));
  return combine(own, shuffle_xor(own, 2 * kQuarterDistance));
}
MK_INLINE float quarters_sum(float own) {
  return over_quarters(own, [](float a, float b) { return a + b; });
}

// Adjacent lanes that share one item.
template <int kCount>
struct Squad {
  static constexpr int kSize = kCount;
  int member;
  bool live;  // shuffles need the whole warp, so a spare squad repeats the last item

  MK_INLINE bool leads() const { return live && member == 0; }
  MK_INLINE float sum(float part) const { return lane_sum<kSize>(part); }
  MK_INLINE u32 greatest(u32 own) const {
    MK_UNROLL
    for (int distance = 1; distance < kSize; distance *= 2) own = greater(own, shuffle_xor(own, distance));
    return own;
  }

  // Deals items to the squads of `threads` threads.
  template <class Body>
  static MK_INLINE void each(u32 thread, u32 threads, int count, Body body) {
    const int in_warp = thread % kLanes / kSize;
    MK_KEEP_LOOP
    for (int first = thread / kLanes * (kLanes / kSize); first < count; first += threads / kSize)
      body(Squad{int(thread % kSize), first + in_warp < count}, lesser(first + in_warp, count - 1));
  }
};

constexpr int kTeamPieces = 1;

// The lanes that hold one attention head, a piece each.
template <Role kRole>
struct Team : Squad<model_shape(kRole).cache_width() / 8> {
  MK_INLINE constexpr int pieces() const { return 1; }
  MK_INLINE int piece(int) const { return this->member; }

  template <class Body>
  static MK_INLINE void each(u32 thread, u32 threads, int count, Body body) {
    Squad<Team::kSize>::each(thread, threads, count, [&](const auto& squad, int item) { body(Team{squad}, item); });
  }
};

// A source of weights for a Unit. slot() gives the units that are `offset` bytes into the tile.
struct FromMemory {
  const u8* tile;

  MK_INLINE const u8* slot(int offset) const { return tile + offset; }
  template <int kCount>
  MK_INLINE Words words(const u8* from) const {
    if constexpr (kCount == 4) return load_constant4(from);
    return {{load_constant(from), kCount == 2 ? load_constant(from + 4) : 0}};
  }
};

MK_INLINE int piece_offset(const Shape& shape, bool value, int position, int piece) {
  return value * shape.block_bytes() / 2 +
         piece_position(shape.cache_width(), value, position, piece) * 8 * shape.cache_element_bytes();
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
