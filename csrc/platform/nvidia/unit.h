// A lane's share of a unit of weights, and how it becomes the A operands of four mma steps.
#pragma once

#include "platform/gpu/lanes.h"

namespace mk {

template <Format kFormat>
class Unit {
 public:
  // from.words<count>(address) loads one, two or four words.
  template <class Source>
  MK_INLINE void load(const u8* unit, int lane, Source from) {
    MK_UNROLL
    for (int i = 0; i < kLoads; ++i) codes_[i] = from.template words<4>(unit + (i * kLanes + lane) * sizeof(Words));
    if constexpr (kGroups > 0)
      notes_ = from.template words<kNoteWords>(unit + code_bytes(kFormat) + lane / 4 * 4 * kNoteWords);
  }

  // `x` is the lane's two vectors of inputs. A group's sum is scaled in float32.
  MK_INLINE void multiply(Quad (&sums)[2], int, const Words* x) const {
    Quad group{};
    MK_UNROLL
    for (int step = 0; step < 4; ++step) {
      each_term<kFormat>(operand(step), [&](Words a) {
        mma(kGroups ? group : sums[step % 2], a, x[step / 2][step % 2 * 2], x[step / 2][step % 2 * 2 + 1]);
      });
      if (kGroups == 0 || (step + 1) * kGroups % 4) continue;
      const float first = scale(step, 0), second = scale(step, 1);
      sums[0] = madd(group, Quad{{first, first, second, second}}, sums[0]), group = {};
    }
  }

  // Calls visit(output, column, eight values in pairs, their group's scale).
  template <class Visit>
  MK_INLINE void decode(int lane, Visit visit) const {
    MK_UNROLL
    for (int part = 0; part < 4; ++part) {
      const int half = part / 2, side = part % 2;
      const Words a = operand(2 * half), b = operand(2 * half + 1);
      visit(lane / 4 + 8 * side, 32 * half + lane % 4 * 8, Words{{a[side], a[2 + side], b[side], b[2 + side]}},
            scale(2 * half, side));
    }
  }

 private:
  static constexpr int kLoads = code_bytes(kFormat) / sizeof(Words) / kLanes;
  static constexpr int kGroups = unit_groups(kFormat);
  static constexpr int kNoteWords = 2 * kGroups * note_bytes(kFormat) / 4;

  // Side 0 is the lane's output in the tile's first half, and side 1 that in its second.
  MK_INLINE u32 note(int step, int side) const {
    const int index = step * kGroups / 4 * 2 + side;
    return note_bytes(kFormat) == 1 ? notes_[0] >> 8 * index & 0xff : notes_[index];
  }
  MK_INLINE float scale(int step, int side) const {
    return kGroups ? bit_cast<float>(scale_bits(kFormat, note(step, side))) : 1;
  }

  // In bf16, except that a float16 matrix's is still float16.
  MK_INLINE Words operand(int step) const {
    if constexpr (is_plain(kFormat)) {
      return codes_[step];
    } else if constexpr (kFormat == Format::kPacked) {
      const FourCodes low = from_packed(codes_[0][step], codes_[2][step], 0),
                      high = from_packed(codes_[1][step], codes_[2][step], 1);
      return {{low.first, low.second, high.first, high.second}};
    } else if constexpr (is_fp8(kFormat)) {
      return from_fp8(codes_[step / 2][step % 2 * 2], codes_[step / 2][step % 2 * 2 + 1]);
    } else if constexpr (kFormat == Format::kInt8) {
      const u32 first = codes_[step / 2][step % 2 * 2], second = codes_[step / 2][step % 2 * 2 + 1];
      return {{int8(first), int8(first >> 8), int8(second), int8(second >> 8)}};
    } else if constexpr (is_int4(kFormat)) {
      const u32 word = codes_[0][step];
      return {{int4(word, step, 0), int4(word, step, 1), int4(word >> 8, step, 0), int4(word >> 8, step, 1)}};
    } else {
      const u32 word = codes_[0][step];
      return {
          {e2m1(word << 12, word << 6), e2m1(word << 8, word << 2), e2m1(word << 4, word >> 2), e2m1(word, word >> 6)}};
    }
  }

  // As a bf16, a byte is that many times 2^-133, so a nibble needs only a mask. One exact fma then scales it to
  // (code - zero) / 64, on the pipe that the masks leave idle.
  MK_INLINE u32 int4(u32 word, int step, int side) const {
    const u32 minus_zero =
        madd_bf16(permute_bytes(note(step, side), 0, 0x4040), bf16_powers(123) | kBf16Signs, kBf16Signs);
    return madd_bf16(word & 0x000f000fu << 4 * side, bf16_powers(127 - 4 * side), minus_zero);
  }

  // Of the even bytes. Under 128's exponent the low bits count in ones, and the sign bit doubles what is taken off.
  static MK_INLINE u32 int8(u32 word) {
    constexpr u32 k128 = bf16_powers(7);
    return madd_bf16((word & 0x007f007fu) | k128, bf16_powers(0), (word & 0x00800080u) | k128 | kBf16Signs);
  }

  static MK_INLINE u32 e2m1(u32 signs, u32 sizes) {
    return madd_bf16((signs & kBf16Signs) | (sizes & 0x01c001c0u), bf16_powers(126), kBf16Signs);
  }

  Words codes_[kLoads] = {};
  Words notes_{};
};

MK_INLINE Quad own_sum(const Quad (&sums)[2], int) { return sums[0] + sums[1]; }

}  // namespace mk
