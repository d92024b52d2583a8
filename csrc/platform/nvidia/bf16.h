// Arithmetic on pairs of bf16 values.
#pragma once

#include "platform/nvidia/intrinsics.h"

namespace mk {

// Also two negative zeros: adding them leaves a product as it is, and sm_80 has no mul.bf16x2.
constexpr u32 kBf16Signs = 0x80008000u;

MK_INLINE constexpr u32 bf16_powers(int exponent) { return 0x00800080u * (127 + exponent); }

// The e4m3 codes in bytes 1 and 3, as bf16 values 2^120 times too small.
MK_INLINE u32 shrunken_e4m3(u32 codes) { return (codes & kBf16Signs) | (codes >> 4 & 0x07f007f0u); }

// Two e4m3 codes, from the low half of a word.
MK_INLINE u32 e4m3_to_bf16(u32 codes) {
  return madd_bf16(shrunken_e4m3(permute_bytes(codes, 0, 0x1404)), bf16_powers(120), kBf16Signs);
}

}  // namespace mk
