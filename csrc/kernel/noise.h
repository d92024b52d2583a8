// Gumbel noise as a pure function of (seed, position, token), so that no schedule or retry can change a draw.
#pragma once

#include "kernel/base.h"

namespace mk {

// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC 2011).
MK_INLINE Words philox(Words counter, u64 key) {
  u32 key0 = u32(key), key1 = u32(key >> 32);
  MK_UNROLL
  for (int round = 0; round < 10; ++round) {
    const u64 a = u64(0xD2511F53u) * counter[0], b = u64(0xCD9E8D57u) * counter[2];
    counter = {{u32(b >> 32) ^ counter[1] ^ key0, u32(b), u32(a >> 32) ^ counter[3] ^ key1, u32(a)}};
    key0 += 0x9E3779B9u, key1 += 0xBB67AE85u;
  }
  return counter;
}

// The random bits of tokens `first_token` to `first_token` + 3.
MK_INLINE Words noise_bits(u64 seed, int position, int first_token) {
  return philox({{u32(first_token) / 4, u32(position), 0, 0}}, seed);
}

// The bits stand for 1 - u, where a float is finest: that end decides how often a rare token wins. Strictly in (0, 1).
MK_INLINE float complement(u32 bits) { return lesser((float(bits) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f); }

MK_INLINE float gumbel(u32 bits) { return -logarithm(-logarithm_1p(-complement(bits))); }

// Above gumbel(bits), with no logarithm: -log(u) > 1 - u, and the exponent bounds log(1 - u).
MK_INLINE float gumbel_bound(u32 bits) {
  return madd(float(127 - int(bit_cast<u32>(complement(bits)) >> 23)), 0.6932f, 0.01f);
}
constexpr float kLargestGumbel = 23;

}  // namespace mk
