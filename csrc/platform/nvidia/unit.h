// A lane's share of a unit of weights, and how it becomes the A operands of four mma steps.
#pragma once

#include "platform/nvidia/lanes.h"

namespace mk {

template <Format kFormat>
struct Unit {
  static constexpr int kLoads = code_bytes(kFormat) / sizeof(Words) / kLanes;
  static constexpr int kGroups = unit_groups(kFormat);
  static constexpr int kNoteWords = 2 * kGroups * note_bytes(kFormat) / 4;

  Words codes[kLoads] = {};
  Words notes{};

  // `four` loads 16 bytes, and `some` loads kNoteWords words.
  template <class Four, class Some>
  MK_INLINE void load(const u8* unit, int lane, Four four, Some some) {
    MK_UNROLL
    for (int i = 0; i < kLoads; ++i) codes[i] = four(reinterpret_cast<const Words*>(unit) + i * kLanes + lane);
    if constexpr (kGroups > 0)
      notes = some(reinterpret_cast<const u32*>(unit + code_bytes(kFormat)) + lane / 4 * kNoteWords);
  }

  // Side 0 is the lane's output in the tile's first half, and side 1 that in its second.
  MK_INLINE u32 note(int step, int side) const {
    const int index = step * kGroups / 4 * 2 + side;
    return note_bytes(kFormat) == 1 ? notes[0] >> 8 * index & 0xff : notes[index];
  }
  MK_INLINE float scale(int step, int side) const {
    return kGroups ? bit_cast<float>(scale_bits(kFormat, note(step, side))) : 1;
  }

  // In bf16, except that a float16 matrix's is still float16.
  MK_INLINE Words operand(int step) const {
    if constexpr (is_plain(kFormat)) {
      return codes[step];
    } else if constexpr (kFormat == Format::kPacked) {
      const u32 first = codes[0][step], second = codes[1][step], high = codes[2][step];
      const u32 first_high = high & kHighByteMask, second_high = rotate_left(high, 4) & kHighByteMask;
      return {{permute_bytes(first, first_high, 0x5140), permute_bytes(first, first_high, 0x7362),
               permute_bytes(second, second_high, 0x5140), permute_bytes(second, second_high, 0x7362)}};
    } else if constexpr (is_fp8(kFormat)) {
      const u32 first = codes[step / 2][step % 2 * 2], second = codes[step / 2][step % 2 * 2 + 1];
      return {{shrunken_e4m3(first << 8), shrunken_e4m3(first), shrunken_e4m3(second << 8), shrunken_e4m3(second)}};
    } else if constexpr (is_int4(kFormat)) {
      const u32 word = codes[0][step];
      return {{int4(word, step, 0), int4(word, step, 1), int4(word >> 8, step, 0), int4(word >> 8, step, 1)}};
    } else {
      const u32 word = codes[0][step];
      return {
          {e2m1(word << 12, word << 6), e2m1(word << 8, word << 2), e2m1(word << 4, word >> 2), e2m1(word, word >> 6)}};
    }
  }

 private:
  // As a bf16, a byte is that many times 2^-133, so a nibble needs only a mask. One exact fma then scales it to
  // (code - zero) / 64, on the pipe that the masks leave idle.
  MK_INLINE u32 int4(u32 word, int step, int side) const {
    const u32 minus_zero =
        madd_bf16(permute_bytes(note(step, side), 0, 0x4040), bf16_powers(123) | kBf16Signs, kBf16Signs);
    return madd_bf16(word & 0x000f000fu << 4 * side, bf16_powers(127 - 4 * side), minus_zero);
  }

  static MK_INLINE u32 e2m1(u32 signs, u32 sizes) {
    return madd_bf16((signs & kBf16Signs) | (sizes & 0x01c001c0u), bf16_powers(126), kBf16Signs);
  }
};

// Calls body.template operator()<format>(). Only the formats that the model has are compiled.
template <Role kRole, int kFirst = 0, class Body>
MK_INLINE void with_format(Format format, const Body& body) {
  constexpr u32 kLeft = model_shape(kRole).formats >> kFirst;
  if constexpr (kLeft & 1)
    if (kLeft == 1 || format == Format(kFirst)) return body.template operator()<Format(kFirst)>();
  if constexpr (kLeft > 1) with_format<kRole, kFirst + 1>(format, body);
}

}  // namespace mk
