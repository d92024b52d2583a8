// How a unit's bytes become vectors of weights. A vector's lanes are outputs.
#pragma once

#include <utility>

#include "platform/cpu/vectors.h"

#ifndef MK_FORMATS  // the stage tests build fewer
#define MK_FORMATS (1u << kFormatCount) - 1
#endif

namespace mk {
inline namespace MK_TARGET {

// Interleaves the first or second eight bytes of each 16-byte block: one instruction on every target.
template <int kSide, int... kIndex>
MK_INLINE Bits interleave(Bytes low, Bytes high, std::integer_sequence<int, kIndex...>) {
  return Bits(__builtin_shufflevector(low, high,
                                      (kIndex / 16 * 16 + kSide * 8 + kIndex % 16 / 2 + kIndex % 2 * kVectorBytes)...));
}

constexpr u32 kFormats = MK_FORMATS;
constexpr int kHalfColumns = kUnitColumns / 2;

// An int4 code is multiplied where it lies in its word, and its input is scaled down to match.
MK_INLINE constexpr float int4_factor(int column) { return 1 / code_divisor(Format::kInt4) / (1 << column % 4 * 4); }

// Columns 4 * step to 4 * step + 3 of one half of a unit, for one vector of outputs.
template <Format kFormat>
struct Columns {
  Bits pairs[2];  // of 16-bit values. With integers, the first has all four codes

  MK_INLINE void load(const u8* unit, int half, int step, int vector) {
    const u8* at = unit + step * kLineBytes + vector * kVectorBytes;
    if constexpr (kFormat == Format::kPacked) {
      const Bytes low = load_as<Bytes>(at + half * kUnitWeights / 2);
      const Bits shared = load_as<Bits>(at + kUnitWeights);
      join(low, Bytes((half ? shared << 4 | shared >> 28 : shared) & kHighByteMask));
    } else if constexpr (kFormat == Format::kFp4) {
      // The two bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 in bf16, and then of their negatives.
      const Bytes codes = Bytes(load_as<Bits>(at) >> 4 * half & 0x0f0f0f0fu);
      join(one_of_sixteen({0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0, 0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0}, codes),
           one_of_sixteen({0, 0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40, 0x80, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0},
                          codes));
    } else if constexpr (is_plain(kFormat)) {
      at += half * kUnitWeights + step * kLineBytes;
      pairs[0] = load_as<Bits>(at), pairs[1] = load_as<Bits>(at + kLineBytes);
    } else if constexpr (kFormat == Format::kInt8) {
      pairs[0] = load_as<Bits>(at + half * kUnitWeights / 2);
    } else if constexpr (is_fp8(kFormat)) {
      const Bits codes = load_as<Bits>(at + half * kUnitWeights / 2);
      pairs[0] = Bits(Shorts(codes << 8) >> 4) & 0x87f087f0u, pairs[1] = Bits(Shorts(codes) >> 4) & 0x87f087f0u;
    } else {
      pairs[0] = load_as<Bits>(at) >> 16 * half;
    }
  }

  MK_INLINE void join(Bytes low, Bytes high) {
    pairs[0] = interleave<0>(low, high, std::make_integer_sequence<int, kVectorBytes>());
    pairs[1] = interleave<1>(low, high, std::make_integer_sequence<int, kVectorBytes>());
  }

  // The code's value over code_divisor(). An int4 code still lacks its zero and its int4_factor().
  MK_INLINE Floats column(int index) const {
    if constexpr (is_int4(kFormat)) {
      return to_floats(pairs[0] & 15u << 4 * index);
    } else if constexpr (kFormat == Format::kInt8) {
      return to_floats(Bits(Ints(pairs[0] << (24 - index % 2 * 16 - index / 2 * 8)) >> 24));
    } else {
      const Bits top = index % 2 ? pairs[index / 2] & 0xffff0000u : pairs[index / 2] << 16;
      return kFormat == Format::kFloat16 ? widen_float16<Floats>(top) : Floats(top);
    }
  }
};

// The group that one half of a unit is in, for one vector of outputs.
template <Format kFormat>
struct Group {
  Floats scale = Floats{} + 1;
  Floats minus_zero{};  // over code_divisor()

  MK_INLINE Group(const u8* unit, int half, int vector) {
    if constexpr (unit_groups(kFormat) > 0) {
      const int first = half * (unit_groups(kFormat) - 1) * kTileOutputs + vector * kVectorLanes;
      const u8* at = unit + code_bytes(kFormat) + first * note_bytes(kFormat);
      const Bits notes =
          note_bytes(kFormat) == 1 ? __builtin_convertvector(load_as<LaneBytes>(at), Bits) : load_as<Bits>(at);
      scale = Floats(scale_bits(kFormat, notes));
      if constexpr (is_int4(kFormat)) minus_zero = to_floats(notes & 0xff) * (-1 / code_divisor(kFormat) / 16);
    }
  }
};

}  // namespace MK_TARGET
}  // namespace mk
