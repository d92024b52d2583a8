// The compiler's vector types, at the width of the target.
//
// The CPU platform is compiled once for each instruction set, and MK_TARGET keeps the copies' symbols apart.
#pragma once

#ifdef __FMA__
#include <immintrin.h>
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#ifndef MK_PAIRS_IN_SOFTWARE
#define MK_PAIRS_IN_SOFTWARE false
#endif

#include "kernel/format.h"
#include "platform/cpu/verbs.h"

namespace mk {
inline namespace MK_TARGET {

constexpr int kLineBytes = 64;
constexpr int kVectorBytes = MK_VECTOR_BYTES;
constexpr int kVectorLanes = kVectorBytes / 4;
constexpr int kLineVectors = kLineBytes / kVectorBytes;
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Bits = u32 __attribute__((vector_size(kVectorBytes)));
using Bytes = u8 __attribute__((vector_size(kVectorBytes)));
using Ints = int __attribute__((vector_size(kVectorBytes)));
using Shorts = short __attribute__((vector_size(kVectorBytes)));
using LaneBytes = u8 __attribute__((vector_size(kVectorLanes)));

MK_INLINE Floats to_floats(Bits small) { return __builtin_convertvector(Ints(small), Floats); }

// table[index] in each byte, for indices below 16.
MK_INLINE Bytes one_of_sixteen(const u8 (&table)[16], Bytes index) {
  Bytes entries;
#pragma GCC unroll 64
  for (int i = 0; i < kVectorBytes; ++i) entries[i] = table[i % 16];
#if defined(__AVX512BW__) && MK_VECTOR_BYTES == 64
  return Bytes(_mm512_shuffle_epi8(__m512i(entries), __m512i(index)));
#elif defined(__AVX2__) && MK_VECTOR_BYTES == 32
  return Bytes(_mm256_shuffle_epi8(__m256i(entries), __m256i(index)));
#else
  return __builtin_shuffle(entries, index);
#endif
}

MK_INLINE Floats vector_madd(Floats a, float b, Floats c) {
#if defined(__AVX512F__) && MK_VECTOR_BYTES == 64
  return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c);
#elif defined(__FMA__) && MK_VECTOR_BYTES == 32
  return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c);
#elif defined(__aarch64__) && MK_VECTOR_BYTES == 16
  return vfmaq_n_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Adds both products of each pair of bf16 values in one instruction, which takes subnormal numbers as zero.
#if defined(__AVX512BF16__)
constexpr bool kMultipliesPairs = true;
MK_INLINE Floats pair_madd(Bits a, u32 b, Floats c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(_mm512_set1_epi32(b)));
}
#else
// The stage tests run this statement of the instruction, on any processor.
constexpr bool kMultipliesPairs = MK_PAIRS_IN_SOFTWARE;
MK_INLINE Floats pair_madd(Bits a, u32 b, Floats c) {
  return vector_madd(Floats(a << 16), low_bf16(b), vector_madd(Floats(a & 0xffff0000u), high_bf16(b), c));
}
#endif

MK_INLINE void store_floats(float* to, Floats values) { __builtin_memcpy(to, &values, sizeof values); }

}  // namespace MK_TARGET
}  // namespace mk
