// How a weight matrix is stored. The order of weights inside a unit is the platform's: see platform/*/layout.h.
//
// A matrix is a run of tiles, and a tile is a run of units of 16 outputs by 64 columns.
//
// A packed unit holds 12-bit codes. Each output's weights are divided by a power of two, so that the largest has the
// bf16 exponent field 15. The code is that bf16 without its top four exponent bits. The unit is the 1,024 low bytes,
// then 128 words of high bytes: word i has those of weights 4i to 4i+3 under kHighByteMask, and those of weights
// 512+4i to 512+4i+3 rotated right by four bits. A weight with no code is stored as zero and listed as an outlier.
#pragma once

#include "kernel/base.h"

namespace mk {

enum class Format : int { kPacked, kBf16, kFloat16 };

constexpr int kUnitColumns = 64;
constexpr int kUnitWeights = kTileOutputs * kUnitColumns;
constexpr u32 kHighByteMask = 0x87878787u;

MK_INLINE constexpr int unit_bytes(Format format) { return kUnitWeights * (format == Format::kPacked ? 12 : 16) / 8; }

// Codes are tiny numbers, so every product's input is published multiplied by this. Finish divides it out.
constexpr float kInputScale = 0x1p64f;

// Listed by output, then by column.
struct Outlier {
  u32 column : 16;
  u32 value : 16;  // the checkpoint's bf16
  u32 output : 24;
  u32 rank : 8;  // how many of this output's outliers come before
};

struct Matrix {
  const u8* tiles;
  const float* notes;  // the four arrays below, back to back
  int outputs;         // a multiple of kTileOutputs
  Format format;

  MK_INLINE const float* scales() const { return notes; }
  MK_INLINE const float* biases() const { return notes + outputs; }
  // Tile t has outliers first_outliers()[t] up to first_outliers()[t + 1].
  MK_INLINE const u32* first_outliers() const { return reinterpret_cast<const u32*>(notes + 2 * outputs); }
  MK_INLINE const Outlier* outliers() const { return reinterpret_cast<const Outlier*>(notes + outliers_at(outputs)); }

  static MK_INLINE constexpr int outliers_at(int outputs) {
    return 2 * outputs + (u32(outputs) / kTileOutputs + 2 & ~1u);
  }
};

}  // namespace mk
