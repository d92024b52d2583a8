// Rounds to bf16, for platforms whose instructions do not, or would let a NaN look like an empty mailbox.
#pragma once

#include "kernel/base.h"

namespace mk {

// To nearest, ties to even. Every NaN becomes the same one.
MK_INLINE u32 to_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
MK_INLINE u32 to_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

}  // namespace mk
