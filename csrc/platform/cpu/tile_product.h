// One tile times 1 to 8 rows.
//
// An output has two running sums, one for each half of a unit, and each takes its columns in ascending order. In a
// format with groups, each half is summed apart and then scaled. That holds for any number of rows and any vector
// width.
#pragma once

#include "platform/cpu/unit.h"

namespace mk {
inline namespace MK_TARGET {

constexpr int kPrefetchBytes = kVectorBytes == 64 ? 8192 : 3072;  // as tuned on Zen 5, and on Zen 3

// A product's input: [unit][row][column of the unit].
struct Inputs {
  float* floats;  // for int4, times int4_factor()
  u32* pairs;     // as they came
  float* totals;  // of each half of a unit, for int4

  static MK_INLINE int index(int rows, int row, int column) {
    return (column / kUnitColumns * rows + row) * kUnitColumns + column % kUnitColumns;
  }
  MK_INLINE Inputs from(int index) const { return {floats + index, pairs + index / 2, totals + index / kHalfColumns}; }
};

// sums[vector][row] += four columns times the rows' first four inputs.
template <Format kFormat, int kVectors, int kRows>
MK_INLINE void multiply_columns(const Columns<kFormat> (&columns)[kVectors], Inputs x,
                                Floats (&sums)[kVectors][kRows]) {
  // The other formats have subnormal codes, or are not bf16 at all.
  constexpr bool kInPairs = kMultipliesPairs && (kFormat == Format::kPacked || kFormat == Format::kBf16);
  MK_UNROLL
  for (int i = 0; i < (kInPairs ? 2 : 4); ++i) {
    MK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      MK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kInPairs)
          sums[v][row] = pair_madd(columns[v].pairs[i], x.pairs[row * kUnitColumns / 2 + i], sums[v][row]);
        else
          sums[v][row] = vector_madd(columns[v].column(i), x.floats[row * kUnitColumns + i], sums[v][row]);
      }
    }
  }
}

// One sweep over a unit keeps enough independent sums in flight to hide the latency of an add, and few enough to stay
// in registers. Two vectors share the load of an input.
template <Format kFormat, int kRows>
struct Sweep {
  static constexpr int kVectors = kRows <= 5 ? lesser(kLineVectors, 2) : 1;
  static constexpr int kHalves = kRows * kVectors <= 4 || kVectorBytes == 64 ? 2 : 1;
  static constexpr int kCount = 2 / kHalves * kLineVectors / kVectors;
  static constexpr int kSteps = kHalfColumns / 4, kStepLines = ceil_div(unit_bytes(kFormat), kLineBytes* kSteps);
  using Sums = Floats[kHalves][kVectors][kRows];

  int index;

  MK_INLINE int half(int h) const { return index % (2 / kHalves) + h; }
  MK_INLINE int vector(int v) const { return index / (2 / kHalves) * kVectors + v; }

  MK_INLINE void multiply(const u8* unit, Inputs x, Sums& sums) const {
#pragma GCC unroll 1
    for (int step = 0; step < kSteps; ++step) {
      MK_UNROLL
      for (int line = index; line < kStepLines; line += kCount)
        __builtin_prefetch(unit + kPrefetchBytes + step * (unit_bytes(kFormat) / kSteps) + line * kLineBytes);
      MK_UNROLL
      for (int h = 0; h < kHalves; ++h) {
        Columns<kFormat> columns[kVectors];
        MK_UNROLL
        for (int v = 0; v < kVectors; ++v) columns[v].load(unit, half(h), step, vector(v));
        multiply_columns(
            columns, Inputs{x.floats + 4 * step, x.pairs + 2 * step, x.totals}.from(half(h) * kHalfColumns), sums[h]);
      }
    }
  }

  MK_INLINE void multiply_groups(const u8* unit, Inputs x, Sums& sums) const {
    Sums parts = {};
    multiply(unit, x, parts);
    MK_UNROLL
    for (int i = 0; i < kHalves * kVectors; ++i) {
      const int h = i / kVectors, v = i % kVectors;
      const Group<kFormat> group(unit, half(h), vector(v));
      MK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Floats part = parts[h][v][row];
        if (is_int4(kFormat)) part = vector_madd(group.minus_zero, x.totals[2 * row + half(h)], part);
        sums[h][v][row] += part * group.scale;
      }
    }
  }
};

// Writes sums[row][output] for the first kRows of the input's `rows`.
template <Format kFormat, int kRows>
__attribute__((noinline)) void multiply_rows(const u8* tile, int units, Inputs x, int rows, float* sums) {
  using S = Sweep<kFormat, kRows>;
  typename S::Sums running[S::kCount] = {};
  for (int unit = 0; unit < units; ++unit, tile += unit_bytes(kFormat), x = x.from(rows * kUnitColumns)) {
    MK_UNROLL
    for (int sweep = 0; sweep < S::kCount; ++sweep) {
      if constexpr (unit_groups(kFormat) > 0)
        S{sweep}.multiply_groups(tile, x, running[sweep]);
      else
        S{sweep}.multiply(tile, x, running[sweep]);
    }
  }
  MK_UNROLL
  for (int vector = 0; vector < kLineVectors; ++vector) {
    MK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto half = [&](int h) {
        return running[vector / S::kVectors * (2 / S::kHalves) + h / S::kHalves][h % S::kHalves][vector % S::kVectors]
                      [row];
      };
      store_floats(sums + row * kTileOutputs + vector * kVectorLanes, half(0) + half(1));
    }
  }
}

// The masks of 4-bit codes leave sixteen registers too few for six rows, so the tile is read again from the cache.
template <Format kFormat, int kRows>
void multiply_tile(const u8* tile, int units, Inputs x, float* sums) {
  constexpr int kFirst = code_bits(kFormat) == 4 && kVectorBytes < 64 && kRows > 5 ? 4 : kRows;
  multiply_rows<kFormat, kFirst>(tile, units, x, kRows, sums);
  if constexpr (kFirst < kRows)
    multiply_rows<kFormat, kRows - kFirst>(tile, units, x.from(kFirst * kUnitColumns), kRows,
                                           sums + kFirst * kTileOutputs);
}

using TileProduct = void (*)(const u8*, int, Inputs, float*);

template <Format kFormat, int... kIndex>
MK_INLINE TileProduct tile_product(int rows, std::integer_sequence<int, kIndex...>) {
  static constexpr TileProduct kByRows[] = {multiply_tile<kFormat, kIndex + 1>...};
  return kByRows[rows - 1];
}

MK_INLINE TileProduct tile_product(Format format, int rows) {
  TileProduct product = nullptr;
  with_format<kFormats>(format, [&]<Format kFormat>() {
    product = tile_product<kFormat>(rows, std::make_integer_sequence<int, kMaxRows>());
  });
  return product;
}

}  // namespace MK_TARGET
}  // namespace mk
