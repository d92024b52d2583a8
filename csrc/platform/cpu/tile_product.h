// One tile times 1 to 8 rows.
//
// An output has two running sums, one for each half of a unit, and each takes its columns in ascending order. That
// holds for any number of rows and any vector width.
#pragma once

#include <utility>

#include "platform/cpu/vectors.h"

namespace mk {
inline namespace MK_TARGET {

// Interleaves the first or second eight bytes of each 16-byte block: one instruction on every target.
template <int kSide, int... kIndex>
MK_INLINE Bits interleave(Bytes low, Bytes high, std::integer_sequence<int, kIndex...>) {
  return Bits(__builtin_shufflevector(low, high,
                                      (kIndex / 16 * 16 + kSide * 8 + kIndex % 16 / 2 + kIndex % 2 * kVectorBytes)...));
}

constexpr int kHalfColumns = kUnitColumns / 2;
constexpr int kPrefetchBytes = 3072;

// Columns 4 * step to 4 * step + 3 of one half of a unit, for one vector of outputs, as two pairs of 16-bit values.
template <Format kFormat>
MK_INLINE void unpack_pairs(const u8* unit, int half, int step, int vector, Bits (&pairs)[2]) {
  if constexpr (kFormat == Format::kPacked) {
    const u8* at = unit + step * kLineBytes + vector * kVectorBytes;
    const Bytes low = load_as<Bytes>(at + half * kUnitWeights / 2);
    const Bits shared = load_as<Bits>(at + kUnitWeights);
    const Bytes high = Bytes((half ? shared << 4 | shared >> 28 : shared) & kHighByteMask);
    pairs[0] = interleave<0>(low, high, std::make_integer_sequence<int, kVectorBytes>());
    pairs[1] = interleave<1>(low, high, std::make_integer_sequence<int, kVectorBytes>());
  } else {
    const u8* at = unit + half * kUnitWeights + 2 * step * kLineBytes + vector * kVectorBytes;
    pairs[0] = load_as<Bits>(at), pairs[1] = load_as<Bits>(at + kLineBytes);
  }
}

template <Format kFormat>
MK_INLINE Floats widen(Bits pair, int side) {
  const Bits top = side ? pair & 0xffff0000u : pair << 16;
  return kFormat == Format::kFloat16 ? widen_float16<Floats>(top) : Floats(top);
}

// A product's input: [unit][row][column of the unit], in float32 and, where an instruction multiplies them, in pairs.
struct Inputs {
  float* floats;
  u32* pairs;

  static MK_INLINE int index(int rows, int row, int column) {
    return (column / kUnitColumns * rows + row) * kUnitColumns + column % kUnitColumns;
  }
};

// sums[vector][row] += two columns times the rows' inputs at index `at` of row 0.
template <Format kFormat, int kVectors, int kRows>
MK_INLINE void multiply_pair(const Bits (&pairs)[kVectors][2], int pair, Inputs x, int at,
                             Floats (&sums)[kVectors][kRows]) {
  constexpr bool kAtOnce = kMultipliesPairs && kFormat != Format::kFloat16;
  MK_UNROLL
  for (int side = 0; side < (kAtOnce ? 1 : 2); ++side) {
    MK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      MK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int index = at + row * kUnitColumns;
        if constexpr (kAtOnce)
          sums[v][row] = pair_madd(pairs[v][pair], x.pairs[index / 2], sums[v][row]);
        else
          sums[v][row] = vector_madd(widen<kFormat>(pairs[v][pair], side), x.floats[index + side], sums[v][row]);
      }
    }
  }
}

// Writes sums[row][output].
template <Format kFormat, int kRows>
__attribute__((noinline)) void multiply_tile(const u8* tile, int units, Inputs x, float* sums) {
  // Enough independent sums in flight to hide the latency of an add, and few enough to stay in registers. Two vectors
  // share the load of an input.
  constexpr int kVectors = kRows <= 5 ? lesser(kLineVectors, 2) : 1;
  constexpr int kHalves = kRows * kVectors <= 4 || kVectorBytes == 64 ? 2 : 1;
  constexpr int kSteps = kHalfColumns / 4, kSweeps = 2 / kHalves * kLineVectors / kVectors;
  constexpr int kStepLines = unit_bytes(kFormat) / kLineBytes / kSteps;

  Floats running[kSweeps][kHalves][kVectors][kRows] = {};
  for (int unit = 0; unit < units; ++unit, tile += unit_bytes(kFormat)) {
    MK_UNROLL
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const int first_half = sweep % (2 / kHalves), first_vector = sweep / (2 / kHalves) * kVectors;
#pragma GCC unroll 1
      for (int step = 0; step < kSteps; ++step) {
        MK_UNROLL
        for (int line = sweep; line < kStepLines; line += kSweeps)
          __builtin_prefetch(tile + kPrefetchBytes + (step * kStepLines + line) * kLineBytes);
        MK_UNROLL
        for (int h = 0; h < kHalves; ++h) {
          Bits pairs[kVectors][2];
          MK_UNROLL
          for (int v = 0; v < kVectors; ++v)
            unpack_pairs<kFormat>(tile, first_half + h, step, first_vector + v, pairs[v]);
          const Inputs from{x.floats + 4 * step, x.pairs + 2 * step};
          MK_UNROLL
          for (int pair = 0; pair < 2; ++pair)
            multiply_pair<kFormat>(pairs, pair, from, (first_half + h) * kHalfColumns + 2 * pair, running[sweep][h]);
        }
      }
    }
    x.floats += kRows * kUnitColumns, x.pairs += kRows * kUnitColumns / 2;
  }
  MK_UNROLL
  for (int vector = 0; vector < kLineVectors; ++vector) {
    MK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto half = [&](int h) {
        return running[vector / kVectors * (2 / kHalves) + h / kHalves][h % kHalves][vector % kVectors][row];
      };
      store_floats(sums + row * kTileOutputs + vector * kVectorLanes, half(0) + half(1));
    }
  }
}

using TileProduct = void (*)(const u8*, int, Inputs, float*);

template <Format kFormat, int... kIndex>
MK_INLINE TileProduct tile_product(int rows, std::integer_sequence<int, kIndex...>) {
  static constexpr TileProduct kByRows[] = {multiply_tile<kFormat, kIndex + 1>...};
  return kByRows[rows - 1];
}

MK_INLINE TileProduct tile_product(Format format, int rows) {
  constexpr auto kEachRow = std::make_integer_sequence<int, kMaxRows>();
  if (format == Format::kPacked) return tile_product<Format::kPacked>(rows, kEachRow);
  if (format == Format::kBf16) return tile_product<Format::kBf16>(rows, kEachRow);
  return tile_product<Format::kFloat16>(rows, kEachRow);
}

}  // namespace MK_TARGET
}  // namespace mk
