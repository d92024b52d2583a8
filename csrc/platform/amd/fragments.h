// Attention's two products over a block, on AMD's matrix units.
//
// The keys are the first product's A operand, so lane 16t + n gets query n mod 8's scores for positions 4t to 4t + 3.
// As weights, those are its B operand of the second product as they are, whose A operand is the transposed values.
#pragma once

#include "platform/gpu/lanes.h"

namespace mk {

MK_INLINE Words arrange_query(Words piece) { return piece; }

template <int kWidth>
class Fragments {
  // Eight pieces fill half of an A operand's rows. Rows 0 to 7 then take two of a lane's positions, and the others two.
  static constexpr bool kNarrow = kWidth == 64;

 public:
  static constexpr int kLoads = kWidth / 32;  // pieces that a lane holds of a block's keys, and of its values
  static constexpr int kGroupLoads = kNarrow ? 2 : 4;
  static constexpr int kHeld = kLoads;
  // No instruction prefetches, so the values are asked for with the keys.
  static constexpr int kEarlyValues = kLoads;

  MK_INLINE explicit Fragments(int lane) : first_key_(quarter_of(lane)), first_value_(lane % (kNarrow ? 8 : 16)) {}

  static MK_INLINE int offset(int lane, int score) { return 4 * quarter_of(lane) + score; }

  // What the lane's load number i holds. This is the inverse of piece_position().
  template <bool kValues>
  static MK_INLINE int position_in_block(int lane, int i) {
    return kValues ? offset(lane, kNarrow ? 2 * side_of(lane) + i : i % 4) : lane % 16;
  }
  template <bool kValues>
  MK_INLINE int piece(int i) const {
    return kValues ? i / 4 * 16 + first_value_ : 4 * i + first_key_;
  }

  struct Scores {
    Quad sum{};

    MK_INLINE void add(int, Words query, Words key) { mfma_twice(sum, key, query); }
    MK_INLINE float operator[](int j) const { return sum[j]; }
  };

  static MK_INLINE Quad spread(int, float keep) { return all(keep); }

  MK_INLINE void add_values(int lane, int group, const Words (&at)[kGroupLoads], u32 b0, u32 b1, Quad keep) {
    MK_UNROLL
    for (int element = 0; element < 8; ++element) {
      const auto of_two = [&](int i) {
        return permute_bytes(at[i][element / 2], at[i + 1][element / 2], element % 2 ? 0x7632 : 0x5410);
      };
      const u32 first = of_two(0), last = of_two(kGroupLoads - 2);
      Quad& sum = sums_[group][element];
      sum = sum * keep;
      mfma(sum, kNarrow && side_of(lane) ? 0 : first, kNarrow && !side_of(lane) ? 0 : last, b0, b1);
    }
  }

  MK_INLINE void finish() {
    if constexpr (kNarrow) {
      MK_UNROLL
      for (int i = 0; i < 32; ++i) sums_[0][i / 4][i % 4] += shuffle_xor(sums_[0][i / 4][i % 4], 32);
    }
  }

  // Writes the sums of kCount queries from `first` on, one after another.
  template <int kCount>
  MK_INLINE void put(int lane, int first, Quad* out) const {
    const u32 place = lane % 16 - first;
    if (place >= kCount || (kNarrow && lane >= 32)) return;
    Quad* to = out + place * (kWidth / 4) + 8 * quarter_of(lane);
    MK_UNROLL
    for (int i = 0; i < 8 * kGroups; ++i) {
      const int group = i / 8, piece = i % 8 / 2, element = i % 2 * 4;
      to[32 * group + i % 8] = quad_of([&](int j) { return sums_[group][element + j][piece]; });
    }
  }

 private:
  static constexpr int kGroups = kLoads / kGroupLoads;

  int first_key_;
  int first_value_;
  Quad sums_[kGroups][8] = {};  // [g][e][i] is element e of piece 16g + 4t + i
};

template <int kBytes>
MK_INLINE void prefetch_block(const u8*, int, u64) {}

}  // namespace mk
