// Stands in for csrc/platform/nvidia/intrinsics.h. Operand layouts are those of the PTX manual.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>

#include "machine.h"

#define MK_KERNEL(threads, blocks) void
#define MK_KERNEL_ARGUMENT

namespace mk {

using emulator::arrive_after_copies;
using emulator::barrier_arrive;
using emulator::barrier_init;
using emulator::barrier_passed;
using emulator::block_count;
using emulator::block_index;
using emulator::fence;
using emulator::fence_copies;
using emulator::shared_memory;
using emulator::thread_index;

template <class T>
T opaque(T value) {
  return value;
}
inline void sync_block() { emulator::barrier(0, emulator::block_threads()); }
inline void sync_warp() { emulator::exchange(emulator::Collective::kSync, {}); }
template <int kThreads>
void sync_first() {
  emulator::barrier(1, kThreads);
}
inline u32 shuffle_xor(u32 value, int distance) {
  return emulator::exchange(emulator::Collective::kShuffle, {value})[thread_index() % 32 ^ distance].words[0];
}
inline u32 shuffle(u32 value, int lane) {
  return emulator::exchange(emulator::Collective::kShuffle, {value})[lane].words[0];
}
inline bool any_lane(bool condition) {
  const emulator::Operands* lanes = emulator::exchange(emulator::Collective::kVote, {condition});
  return std::any_of(lanes, lanes + 32, [](const auto& lane) { return lane.words[0]; });
}

inline float madd(float a, float b, float c) { return std::fma(a, b, c); }
inline float quotient(float a, float b) { return a / b; }
inline float exponential(float x) { return x < -87.33f ? 0 : std::exp(x); }
inline float logarithm(float x) { return std::log(x); }
inline float logarithm_1p(float x) { return std::log1p(x); }
inline float greater(float a, float b) { return std::fmax(a, b); }
inline float lesser(float a, float b) { return std::fmin(a, b); }
inline float inverse_root(float x) { return 1 / std::sqrt(x); }

inline u32 to_bf16(float low, float high) {
  const auto one = [](float x) {
    const u32 bits = bit_cast<u32>(x);
    return std::isnan(x) ? 0x7fff : (bits >> 16) + ((bits & 0xffff) + (bits >> 16 & 1) > 0x8000);
  };
  return one(low) | one(high) << 16;
}
inline float low_float16(u32 pair) {
  const int exponent = pair >> 10 & 31, fraction = pair & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : std::ldexp(float(fraction + (exponent ? 1024 : 0)), greater(exponent, 1) - 25);
  return pair & 0x8000 ? -size : size;
}
inline float high_float16(u32 pair) { return low_float16(pair >> 16); }

inline u32 madd_bf16(u32 a, u32 b, u32 c) {
  return to_bf16(std::fma(low_bf16(a), low_bf16(b), low_bf16(c)), std::fma(high_bf16(a), high_bf16(b), high_bf16(c)));
}

inline u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((a | u64(b) << 32) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
inline u32 rotate_left(u32 x, int bits) { return x << bits | x >> (32 - bits); }

// Lane 4g + t holds A[g or g + 8][2t, 2t + 1, and those + 8], B[the same k][g], and C[g or g + 8][2t, 2t + 1].
__attribute__((noinline)) inline void mma(Quad& c, Words a, u32 b0, u32 b1) {
  const emulator::Operands* lanes = emulator::exchange(emulator::Collective::kMma, {a[0], a[1], a[2], a[3], b0, b1});
  const int lane = thread_index() % 32;
  for (int i = 0; i < 4; ++i) {
    double sum = c[i];
    for (int t = 0; t < 4; ++t) {
      for (int k_half = 0; k_half < 2; ++k_half) {
        const u32 left = lanes[lane / 4 * 4 + t].words[2 * k_half + i / 2];
        const u32 right = lanes[(lane % 4 * 2 + i % 2) * 4 + t].words[4 + k_half];
        sum += double(low_bf16(left)) * low_bf16(right) + double(high_bf16(left)) * high_bf16(right);
      }
    }
    c[i] = float(sum);
  }
}

template <int kBytes>
u32* aligned(const void* address) {
  emulator::require(address && u64(address) % kBytes == 0, "an address is null or not aligned");
  return static_cast<u32*>(const_cast<void*>(address));
}

inline u32 load_constant(const void* from) { return *aligned<4>(from); }
inline Words load_constant4(const void* from) { return *reinterpret_cast<const Words*>(aligned<16>(from)); }
inline u8* load_pointer(u8* const* from) { return *from; }
inline u32 peek(const void* from) { return emulator::load(aligned<4>(from)); }
inline Words peek4(const void* from) {
  const u32* words = aligned<16>(from);
  return {{peek(words), peek(words + 1), peek(words + 2), peek(words + 3)}};
}
inline u32 load_written(const void* from) { return peek(from); }
inline Words load_written4(const void* from) { return peek4(from); }
inline Words load_history4(const void* from, u64) { return peek4(from); }
inline Words load_history2(const void* from, u64) { return {{peek(aligned<8>(from)), peek(aligned<8>(from) + 1)}}; }

inline void prefetch_line(const void* from) { (void)*static_cast<const volatile u32*>(aligned<4>(from)); }

inline void store2(void* to, u32 first, u32 second) {
  emulator::store(aligned<8>(to), first, false), emulator::store(aligned<8>(to) + 1, second, false);
}
inline void store4(void* to, Words words) {
  for (int i = 0; i < 4; ++i) emulator::store(aligned<16>(to) + i, words[i], false);
}
inline void post(u32* to, u32 word) { emulator::store(aligned<4>(to), word, true); }
inline void post2(u32* to, u32 first, u32 second) { post(aligned<8>(to), first), post(to + 1, second); }
inline void post4(u32* to, Words words) {
  for (int i = 0; i < 4; ++i) post(aligned<16>(to) + i, words[i]);
}
inline void lower_to(u32* word, u32 value) { *word = lesser(*word, value); }

inline u32 peek_host(const u32* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
inline void post_host(u32* to, u32 word) { __atomic_store_n(to, word, __ATOMIC_RELAXED); }

inline u32 microseconds() {
  return u32(std::chrono::steady_clock::now().time_since_epoch() / std::chrono::microseconds(1));
}
inline u32 cycles() {
  static u32 now = 0;
  return now += 1000;
}
constexpr u32 kSpinsPerCheck = 32;
inline void relax(u32) { emulator::yield(); }

inline Words load_copied(const Words* shared) {
  emulator::note_copied_load();
  return *shared;
}
template <int kCount>
Words load_copied_words(const u32* shared) {
  emulator::note_copied_load();
  Words words{};
  std::copy_n(aligned<4 * kCount>(shared), kCount, words.at);
  return words;
}
inline u64 evict_first_policy() { return 0; }
inline u64 evict_normal_policy() { return 0; }
inline void copy_async(Words* shared, const Words* from) { emulator::copy_async(shared, from, sizeof(Words)); }
inline void copy_bulk(void* shared, const void* from, u32 bytes, u64* barrier, u64) {
  emulator::copy_bulk(shared, from, bytes, barrier);
}
// Touches both ends, so that a prefetch of unmapped memory shows.
inline void prefetch_bulk(const void* from, u32 bytes, u64) {
  const volatile u32* words = aligned<16>(from);
  (void)(words[0] + words[bytes / 4 - 1]);
}

}  // namespace mk
