// The order of weights in a unit, and of entries in a KV block, on NVIDIA: that of mma.m16n8k16's operands.
#pragma once

#include "kernel/format.h"

namespace mk::nvidia {

// Where columns 2 * pair and 2 * pair + 1 of an output go, counted in pairs.
//
// A sum does not care which column takes which k index. They are assigned so that the 16 bytes which lane 4r + t
// polls, columns 8t to 8t + 7 of each half of the unit, are its B operands for two steps as they are.
constexpr int pair_position(Format format, int output, int pair) {
  const int lane = output % 8 * 4 + pair / 4 % 4;
  const int step = pair / 16 * 2 + pair / 2 % 2;
  const int k_half = pair % 2, output_half = output / 8;
  if (format == Format::kPacked) return k_half * 256 + lane * 8 + step * 2 + output_half;
  return step * 128 + lane * 4 + k_half * 2 + output_half;
}

// Where a piece goes among a block's keys or its values, counted in pieces. Each 32 in a row are one load of a warp.
MK_INLINE constexpr int piece_position(bool value, int position, int piece) {
  if (!value) return (piece / 4 * 2 + position / 8) * 32 + position % 8 * 4 + piece % 4;
  return (piece / 8 * 4 + position / 8 * 2 + position % 2) * 32 + piece % 8 * 4 + position % 8 / 2;
}

}  // namespace mk::nvidia
