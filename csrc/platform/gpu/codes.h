// Codes as pairs of bf16 values, by steps that every GPU has. The vendor's intrinsics must be declared first.
#pragma once

#include "kernel/format.h"

namespace mk {

// The e4m3 codes in bytes 1 and 3, as bf16 values 2^120 times too small. Matrix units keep the subnormal ones.
MK_INLINE u32 shrunken_e4m3(u32 codes) { return (codes & 0x80008000u) | (codes >> 4 & 0x07f007f0u); }

// Eight FP8 codes. Each word has its first pair in its even bytes.
MK_INLINE Words from_fp8(u32 first, u32 second) {
  return {{shrunken_e4m3(first << 8), shrunken_e4m3(first), shrunken_e4m3(second << 8), shrunken_e4m3(second)}};
}

// Four packed codes from their low bytes, and the word of high bytes that they share with a unit's other half.
struct FourCodes {
  u32 first;
  u32 second;
};
MK_INLINE FourCodes from_packed(u32 low, u32 shared, int half) {
  const u32 high = (half ? rotate_left(shared, 4) : shared) & kHighByteMask;
  return {permute_bytes(low, high, 0x5140), permute_bytes(low, high, 0x7362)};
}

// Of two floats that bf16 holds exactly.
MK_INLINE u32 exact_bf16(float low, float high) {
  return permute_bytes(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
}

// Calls use() with bf16 terms that sum to the weights. A float16 is its leading eight bits and its last three.
template <Format kFormat, class Use>
MK_INLINE void each_term(Words weights, Use use) {
  if constexpr (kFormat != Format::kFloat16) {
    use(weights);
  } else {
    Words leading, rest;
    MK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float low = low_float16(weights[i]), high = high_float16(weights[i]);
      leading[i] = exact_bf16(low, high);
      rest[i] = exact_bf16(low - low_bf16(leading[i]), high - high_bf16(leading[i]));
    }
    use(leading), use(rest);
  }
}

}  // namespace mk
