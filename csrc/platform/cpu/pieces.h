// Squads, heads and KV blocks on the CPU, where a group of threads is one thread.
#pragma once

#include "platform/cpu/vectors.h"

#include "kernel/kv_cache.h"
#include "platform/cpu/layout.h"

namespace mk {
inline namespace MK_TARGET {

constexpr Shape kEveryStage{.ffn = 1,
                            .experts = kMaxExperts,
                            .recurrent_layers = 1,
                            .ranks = kMaxRanks,
                            .lane_head = kJoinedLanes,
                            .post_norms = true,
                            .keeps_hidden = true,
                            .fuses = true,
                            .screened = true};

// One thread does a whole squad's work.
struct Squad {
  static constexpr int kSize = 1, member = 0;
  static constexpr bool live = true;

  MK_INLINE bool leads() const { return true; }
  MK_INLINE float sum(float part) const { return part; }
  MK_INLINE u32 greatest(u32 own) const { return own; }
};

constexpr int kTeamPieces = kMaxHeadDim / 8;

// One thread holds a whole attention head.
class Team {
 public:
  MK_INLINE explicit Team(const Shape& shape) : pieces_(shape.cache_width() / 8) {}
  MK_INLINE int pieces() const { return pieces_; }
  MK_INLINE int piece(int i) const { return i; }
  MK_INLINE float sum(float part) const { return part; }

 private:
  int pieces_;
};

MK_INLINE void store_piece(const Shape& shape, u8* block, bool value, int position, int piece, Words words) {
  for (int pair = 0; pair < 4; ++pair) {
    const int at = cpu::entry_position(shape.cache_width(), value, position, 4 * piece + pair);
    if (shape.fp8_cache)
      reinterpret_cast<u16*>(block)[at] = u16(words[pair / 2] >> pair % 2 * 16);
    else
      reinterpret_cast<u32*>(block)[at] = words[pair];
  }
}

MK_INLINE Words load_piece(const Shape& shape, const u8* block, bool value, int position, int piece) {
  Words words{};
  for (int pair = 0; pair < 4; ++pair) {
    const int at = cpu::entry_position(shape.cache_width(), value, position, 4 * piece + pair);
    if (shape.fp8_cache)
      words[pair / 2] |= u32(reinterpret_cast<const u16*>(block)[at]) << pair % 2 * 16;
    else
      words[pair] = reinterpret_cast<const u32*>(block)[at];
  }
  return words;
}

}  // namespace MK_TARGET
}  // namespace mk
