// The order of weights in a unit, and of entries in a KV block, on the CPU. No sum runs across a vector's lanes, so
// every vector width reads the same bytes and sums in the same order.
#pragma once

#include "kernel/format.h"

namespace mk::cpu {

// Where a weight goes, counted in weights. Four columns of all outputs are adjacent, and with 4 bits so are the four
// that are half a unit on. In a packed or an FP4 unit, interleaving bytes within 16-byte blocks puts the outputs in
// order.
constexpr int code_position(Format format, int output, int column) {
  const int pair = column / 2 % 2, odd = column % 2;
  const int interleaved = output / 4 * 16 + pair * 8 + output % 4 * 2 + odd;
  if (format == Format::kFp4) return column % 32 / 4 * 128 + interleaved * 2 + column / 32;
  if (code_bits(format) == 4) return column % 32 / 4 * 128 + output * 8 + column / 32 * 4 + column % 4;
  if (code_bits(format) == 8) return column / 4 * 64 + output * 4 + odd * 2 + pair;
  if (code_bits(format) == 12) return column / 4 * 64 + interleaved;
  return column / 4 * 64 + pair * 32 + output * 2 + odd;
}

constexpr int note_position(Format, int output, int group) { return group * kTileOutputs + output; }

// Where elements 2 * pair and 2 * pair + 1 of a key or a value go in a block, counted in pairs. Keys are transposed.
MK_INLINE constexpr int entry_position(int width, bool value, int position, int pair) {
  return value ? (kBlockPositions + position) * (width / 2) + pair : pair * kBlockPositions + position;
}

}  // namespace mk::cpu
