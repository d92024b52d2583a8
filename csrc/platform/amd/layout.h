// The order of weights in a unit, and of entries in a KV block, on AMD: that of v_mfma_f32_16x16x16_bf16's operands.
#pragma once

#include "kernel/format.h"

namespace mk::amd {

// Where a weight goes, counted in weights. Lane 16t + m holds columns 8t to 8t + 7 of each half of the unit, for
// output m. A sum does not care which column takes which k index, so the 16 bytes that a lane polls are its B operands
// for two steps as they are.
constexpr int code_position(Format format, int output, int column) {
  const int lane = column / 8 % 4 * 16 + output, half = column / 32, own = column % 8;
  if (code_bits(format) == 4) return lane * 16 + half * 8 + own % 4 * 2 + own / 4;
  if (code_bits(format) == 8) return lane * 16 + half * 8 + own / 4 * 4 + own % 2 * 2 + own / 2 % 2;
  return half * 512 + lane * 8 + own;
}

constexpr int note_position(Format, int output, int group) { return group * kTileOutputs + output; }

// Where a piece goes among a block's keys or its values, counted in pieces. Each 64 in a row are one load of a wave.
MK_INLINE constexpr int piece_position(int width, bool value, int position, int piece) {
  if (!value) return piece * 16 + position;
  if (width == 64) return position % 2 * 64 + position / 2 * 8 + piece;
  return (piece / 16 * 4 + position % 4) * 64 + position / 4 * 16 + piece % 16;
}

}  // namespace mk::amd
