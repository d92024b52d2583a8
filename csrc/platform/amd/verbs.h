// The verbs that AMD has no instruction for.
#pragma once

#include "platform/amd/intrinsics.h"

#include "kernel/rounding.h"

namespace mk {

// Each nibble of the selector names a byte of the two words.
MK_INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u32 spread = (selector | selector << 8) & 0x00ff00ffu;
  return pick_bytes(low, high, (spread | spread << 4) & 0x07070707u);
}

// The quotient makes up for the rounding of 1 + x.
MK_INLINE float logarithm_1p(float x) {
  const float sum = 1 + x;
  return sum == 1 ? x : logarithm(sum) * quotient(x, sum - 1);
}

template <int kCount>
MK_INLINE Words load_copied(const u32* shared) {
  struct alignas(4 * kCount) Some {
    u32 at[kCount];
  } const some = *reinterpret_cast<const Some*>(shared);
  Words words{};
  MK_UNROLL
  for (int i = 0; i < kCount; ++i) words[i] = some.at[i];
  return words;
}
MK_INLINE void fence_copies() {}

// A load names its policy in the instruction, and none only prefetches. History is read with the default one.
MK_INLINE u64 evict_first_policy() { return 0; }
MK_INLINE u64 evict_normal_policy() { return 0; }
MK_INLINE void prefetch_line(const void*) {}
MK_INLINE Words load_history4(const void* from, u64) { return load_written4(from); }
MK_INLINE Words load_history2(const void* from, u64) {
  return {{load_written(from), load_written(static_cast<const u32*>(from) + 1)}};
}

}  // namespace mk
