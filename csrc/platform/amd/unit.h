// A lane's share of a unit of weights, and how it becomes the A operands of four MFMA steps.
#pragma once

#include "platform/gpu/lanes.h"

namespace mk {

template <Format kFormat>
class Unit {
 public:
  // from.words<count>(address) loads one, two or four words.
  template <class Source>
  MK_INLINE void load(const u8* unit, int lane, Source from) {
    if constexpr (is_plain(kFormat)) {
      for (int half = 0; half < 2; ++half)
        codes_[half] = from.template words<4>(unit + half * kUnitWeights + 16 * lane);
    } else if constexpr (kFormat == Format::kPacked) {
      MK_UNROLL
      for (int plane = 0; plane < 3; ++plane) codes_[plane] = from.template words<2>(unit + plane * 512 + 8 * lane);
    } else {
      codes_[0] = from.template words<code_bits(kFormat) / 2>(unit + 2 * code_bits(kFormat) * lane);
    }
    MK_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const u8* notes = unit + code_bytes(kFormat) + group * kTileOutputs * kNoteBytes;
      sum_notes_[group] = from.template words<kNoteBytes>(notes + 4 * kNoteBytes * quarter_of(lane));
      const int own = lane % 16 * kNoteBytes;
      own_notes_[group] = from.template words<1>(notes + own / 4 * 4)[0] >> own % 4 * 8;
    }
  }

  // `x` is the lane's two vectors of inputs. Only the lanes of the unit's own side get a sum that means anything.
  MK_INLINE void multiply(Quad (&sums)[2], int side, const Words* x) const {
    Quad group{};
    MK_UNROLL
    for (int half = 0; half < 2; ++half) {
      each_term<kFormat>(operand(half), [&](Words a) { mfma_twice(kGroups ? group : sums[side], a, x[half]); });
      if (kGroups == 0 || (half + 1) * kGroups % 2) continue;
      const Words& notes = sum_notes_[half * kGroups / 2];
      const Quad scales = quad_of([&](int i) { return scale(kNoteBytes == 1 ? notes[0] >> 8 * i : notes[i]); });
      // Else the compiler may put off every group's scaling until the tile ends, and spill them.
      sums[side] = quad_of([&](int i) { return opaque(madd(group[i], scales[i], sums[side][i])); }), group = {};
    }
  }

  // Calls visit(output, column, eight values in pairs, their group's scale).
  template <class Visit>
  MK_INLINE void decode(int lane, Visit visit) const {
    MK_UNROLL
    for (int half = 0; half < 2; ++half)
      visit(lane % 16, 32 * half + 8 * quarter_of(lane), operand(half), kGroups ? scale(own_note(half)) : 1);
  }

 private:
  static constexpr int kGroups = unit_groups(kFormat);
  static constexpr int kNoteBytes = note_bytes(kFormat);

  MK_INLINE u32 own_note(int half) const { return own_notes_[half * kGroups / 2]; }
  static MK_INLINE float scale(u32 note) {
    return bit_cast<float>(scale_bits(kFormat, kNoteBytes == 1 ? note & 0xff : note));
  }

  // In bf16, except that a float16 matrix's is still float16.
  MK_INLINE Words operand(int half) const {
    if constexpr (is_plain(kFormat)) {
      return codes_[half];
    } else if constexpr (is_fp8(kFormat)) {
      return from_fp8(codes_[0][2 * half], codes_[0][2 * half + 1]);
    } else if constexpr (kFormat == Format::kInt8) {
      const auto pair = [&](int i) {
        const u32 word = codes_[0][2 * half + i / 2] << 8 - i % 2 * 8;
        return exact_bf16(float(int(word << 16) >> 24), float(int(word) >> 24));
      };
      return {{pair(0), pair(1), pair(2), pair(3)}};
    } else {
      const FourCodes low = four(half, 0), high = four(half, 1);
      return {{low.first, low.second, high.first, high.second}};
    }
  }

  MK_INLINE FourCodes four(int half, int which) const {
    const u32 nibbles = codes_[0][half] >> 4 * which;
    if constexpr (kFormat == Format::kPacked) {
      return from_packed(codes_[half][which], codes_[2][which], half);
    } else if constexpr (is_int4(kFormat)) {
      // There is no bf16 arithmetic, but one instruction widens a byte. (code - zero) / 64 is exact in bf16.
      const float minus_zero = float(own_note(half) & 0xff) * -0x1p-10f;
      const u32 bytes = opaque(nibbles & 0x0f0f0f0fu);
      const auto value = [&](int i) { return madd(float(bytes >> 8 * i & 0xff), 0x1p-6f, minus_zero); };
      return {exact_bf16(value(0), value(1)), exact_bf16(value(2), value(3))};
    } else {
      // The two bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 in bf16.
      const u32 sizes = nibbles & 0x07070707u, low = pick_bytes(0xc0800000u, 0xc0804000u, sizes);
      const u32 high = pick_bytes(0x3f3f3f00u, 0x40404040u, sizes) | (nibbles << 4 & 0x80808080u);
      return {permute_bytes(low, high, 0x5140), permute_bytes(low, high, 0x7362)};
    }
  }

  Words codes_[3] = {};
  Words sum_notes_[2] = {};  // of the four outputs whose sums the lane holds
  u32 own_notes_[2] = {};    // of the output whose weights it holds
};

MK_INLINE Quad own_sum(const Quad (&sums)[2], int lane) {
  return quad_of([&](int i) { return choose(side_of(lane), sums[1][i], sums[0][i]); });
}

}  // namespace mk
