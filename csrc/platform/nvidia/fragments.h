// Attention's two products over a block, on NVIDIA's matrix units.
//
// Lane 4g + t gets query g's scores for positions 2t, 2t + 1, 2t + 8 and 2t + 9. As weights, those are its B operand
// of the second product as they are, whose A operand is the transposed values.
#pragma once

#include "platform/gpu/lanes.h"

namespace mk {

// As an A operand, a piece's first two words are rows 0 to 7, and its last two are rows 8 to 15. So it serves two
// steps as it is, and each step keeps one half of its result.
MK_INLINE Words arrange_query(Words piece) { return {{piece[0], piece[2], piece[1], piece[3]}}; }

template <int kWidth>
class Fragments {
 public:
  static constexpr int kLoads = kWidth / 16;  // pieces that a lane holds of a block's keys, and of its values
  static constexpr int kGroupLoads = 4;       // of values, that are transposed together
  // Registers hold the sums, and this many pieces of the keys or the values at a time.
  static constexpr int kHeld = kWidth <= 128 ? kLoads : 4;
  // So many of the values are loaded before the keys have been used.
  static constexpr int kEarlyValues = kWidth <= 128 ? 4 : 0;

  MK_INLINE explicit Fragments(int lane) : first_key_(opaque(quarter_of(lane))), first_value_(opaque(row_of(lane))) {}

  static MK_INLINE int offset(int lane, int score) { return 2 * quarter_of(lane) + score % 2 + score / 2 * 8; }

  // What the lane's load number i holds. This is the inverse of piece_position().
  template <bool kValues>
  static MK_INLINE int position_in_block(int lane, int i) {
    return kValues ? offset(lane, i % 4) : row_of(lane) + i % 2 * 8;
  }
  template <bool kValues>
  MK_INLINE int piece(int i) const {
    return kValues ? i / 4 * 8 + first_value_ : i / 2 * 4 + first_key_;
  }

  struct Scores {
    Quad sums[2][2] = {};

    MK_INLINE void add(int i, Words query, Words key) {
      mma(sums[i % 2][0], query, key[0], key[1]);
      mma(sums[i % 2][1], query, key[2], key[3]);
    }
    MK_INLINE float operator[](int j) const { return sums[j / 2][0][j % 2] + sums[j / 2][1][2 + j % 2]; }
  };

  // The sums of lane 4g + t are those of queries 2t and 2t + 1.
  static MK_INLINE Quad spread(int lane, float keep) {
    const float first = shuffle(keep, 8 * quarter_of(lane)), second = shuffle(keep, 8 * quarter_of(lane) + 4);
    return {{first, second, first, second}};
  }

  MK_INLINE void add_values(int, int group, const Words (&at)[kGroupLoads], u32 b0, u32 b1, Quad keep) {
    MK_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const Words a = {
          {permute_bytes(at[0][pair], at[1][pair], 0x5410), permute_bytes(at[0][pair], at[1][pair], 0x7632),
           permute_bytes(at[2][pair], at[3][pair], 0x5410), permute_bytes(at[2][pair], at[3][pair], 0x7632)}};
      Quad& sum = sums_[4 * group + pair];
      sum = sum * keep;
      mma(sum, a, b0, b1);
    }
  }

  MK_INLINE void finish() {}

  // Writes the sums of kCount queries from `first` on, one after another.
  template <int kCount>
  MK_INLINE void put(int lane, int first, Quad* out) const {
    MK_UNROLL
    for (int turn = 0; turn < lesser(kCount, 2); ++turn) {
      const int side = kCount == 1 ? first % 2 : turn;
      const auto own = [&](int i, int half) { return side ? sums_[i][2 * half + 1] : sums_[i][2 * half]; };
      const u32 place = 2 * quarter_of(lane) + side - first;
      if (place >= kCount) continue;
      Quad* to = out + place * (kWidth / 4) + 2 * row_of(lane);
      MK_UNROLL
      for (int i = 0; i < kLoads; i += 2)
        to[i / 4 * 16 + i / 2 % 2] = {{own(i, 0), own(i, 1), own(i + 1, 0), own(i + 1, 1)}};
    }
  }

 private:
  // Opaque, or each piece's offset would become an OR with a register of its own.
  int first_key_;
  int first_value_;
  Quad sums_[kLoads] = {};  // element 64 (i / 4) + 8g + 2 (i mod 4) and the next, for two queries
};

// Asks L2 for a block of the cache. The whole warp calls this.
template <int kBytes>
MK_INLINE void prefetch_block(const u8* block, int lane, u64 policy) {
  if constexpr (tuning().bulk_copies) {
    if (lane == 0) prefetch_bulk(block, kBytes, policy);
  } else {
    MK_UNROLL
    for (int at = 0; at < kBytes; at += 64 * kLanes) prefetch_line(block + at + 64 * lane);
  }
}

}  // namespace mk
