// What every other header needs. GPU code is compiled with no standard library, so the kernel uses none.
#pragma once

#if defined(__CUDACC__) || defined(__HIP__)
#define MK_INLINE inline __attribute__((always_inline))
#define MK_LARGE MK_INLINE
#define MK_UNROLL _Pragma("unroll")
#define MK_SIMD MK_UNROLL
#define MK_KEEP_LOOP _Pragma("unroll 1")
#else
#ifdef MK_QUICK_BUILD  // for tests
#define MK_INLINE inline
#define MK_UNROLL
#else
#define MK_INLINE inline __attribute__((always_inline))
#define MK_UNROLL _Pragma("GCC unroll 16")
#endif
#define MK_LARGE inline  // too large to copy into each caller, except on a GPU, where a call spills registers
#define MK_SIMD _Pragma("omp simd")
#define MK_KEEP_LOOP
#endif

// For a lambda so large that a compiler would leave it as a call.
#define MK_LAMBDA __attribute__((always_inline))

namespace mk {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int kMaxRequests = 8;   // in one launch: each needs a row
constexpr int kMaxRows = 8;       // positions in one pass: the columns of a matrix instruction
constexpr int kTileOutputs = 16;  // outputs in one tile: the rows of a matrix instruction
constexpr int kMaxHeadDim = 256;
constexpr int kMaxDeltaDim = 128;  // of a recurrent head's keys, and of its values
constexpr int kMaxExperts = 512;
constexpr int kMaxPicks = 16;        // experts for each row
constexpr int kPagePositions = 256;  // positions in one page of the KV cache
constexpr int kBlockPositions = 16;  // positions in one block of a page: one matrix instruction's worth
constexpr int kMaxQueries = 8;       // queries that share a read of a block

// A word that nobody has written yet: two bf16 NaNs that no conversion produces.
constexpr u32 kEmpty = 0xffffffffu;

template <class T>
MK_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MK_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
// With `?:` a compiler may choose between two addresses, which takes an array out of its registers.
template <class T>
MK_INLINE constexpr T choose(bool first, T a, T b) {
  return first ? a : b;
}
MK_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
MK_INLINE constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Four 32-bit values: the unit of every wide load and store.
template <class T>
struct alignas(16) Four {
  T at[4];
  MK_INLINE T& operator[](int i) { return at[i]; }
  MK_INLINE const T& operator[](int i) const { return at[i]; }
};
using Words = Four<u32>;
using Quad = Four<float>;

MK_INLINE Words empty_words() { return {{kEmpty, kEmpty, kEmpty, kEmpty}}; }

template <class To, class From>
MK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
#endif
  return to;
}

// A word holds two bf16 values.
MK_INLINE float low_bf16(u32 pair) { return bit_cast<float>(pair << 16); }
MK_INLINE float high_bf16(u32 pair) { return bit_cast<float>(pair & 0xffff0000u); }

constexpr float kLargestFloat = 0x1.fffffep127f;
MK_INLINE float minus_infinity() { return bit_cast<float>(0xff800000u); }
MK_INLINE bool is_finite(float x) { return (bit_cast<u32>(x) & 0x7f800000u) != 0x7f800000u; }

}  // namespace mk
