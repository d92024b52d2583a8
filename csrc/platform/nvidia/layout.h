// The order of weights in a unit, and of entries in a KV block, on NVIDIA: that of mma.m16n8k16's operands.
#pragma once

#include "kernel/format.h"

namespace mk::nvidia {

// Which register of which lane holds columns 2 * pair and 2 * pair + 1 of an output, in one of a unit's four steps.
//
// A sum does not care which column takes which k index. They are assigned so that the 16 bytes which lane 4r + t
// polls, columns 8t to 8t + 7 of each half of the unit, are its B operands for two steps as they are.
struct Fragment {
  int lane, step, k_half, output_half;

  constexpr Fragment(int output, int pair)
      : lane(output % 8 * 4 + pair / 4 % 4),
        step(pair / 16 * 2 + pair / 2 % 2),
        k_half(pair % 2),
        output_half(output / 8) {}
};

// Where a weight goes, counted in weights. In the formats of 12 and 16 bits, a pair's columns are side by side.
constexpr int code_position(Format format, int output, int column) {
  const auto [lane, step, k_half, output_half] = Fragment(output, column / 2);
  const int odd = column % 2;
  if (code_bits(format) == 4) return lane * 32 + step * 8 + odd * 4 + k_half * 2 + output_half;
  if (code_bits(format) == 8) return step / 2 * 512 + lane * 16 + step % 2 * 8 + k_half * 4 + odd * 2 + output_half;
  if (code_bits(format) == 12) return k_half * 512 + lane * 16 + step * 4 + output_half * 2 + odd;
  return step * 256 + lane * 8 + k_half * 4 + output_half * 2 + odd;
}

// Counted in notes. Those that a lane needs are side by side.
constexpr int note_position(Format format, int output, int group) {
  return (output % 8 * unit_groups(format) + group) * 2 + output / 8;
}

// Where a piece goes among a block's keys or its values, counted in pieces. Each 32 in a row are one load of a warp.
MK_INLINE constexpr int piece_position(int, bool value, int position, int piece) {
  if (!value) return (piece / 4 * 2 + position / 8) * 32 + position % 8 * 4 + piece % 4;
  return (piece / 8 * 4 + position / 8 * 2 + position % 2) * 32 + piece % 8 * 4 + position % 8 / 2;
}

}  // namespace mk::nvidia
