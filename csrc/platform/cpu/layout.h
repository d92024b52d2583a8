// The order of weights in a unit, and of entries in a KV block, on the CPU. No sum runs across a vector's lanes, so
// every vector width reads the same bytes and sums in the same order.
#pragma once

#include "kernel/format.h"

namespace mk::cpu {

// Where columns 2 * pair and 2 * pair + 1 of an output go, counted in pairs. Four columns of all outputs are adjacent.
// In a packed unit they are arranged so that interleaving bytes within 16-byte blocks puts the outputs in order.
constexpr int pair_position(Format format, int output, int pair) {
  const int within = format == Format::kPacked ? output / 4 * 8 + pair % 2 * 4 + output % 4 : pair % 2 * 16 + output;
  return pair / 2 * 32 + within;
}

// Where elements 2 * pair and 2 * pair + 1 of a key or a value go in a block, counted in pairs. Keys are transposed.
MK_INLINE constexpr int entry_position(int width, bool value, int position, int pair) {
  return value ? (kBlockPositions + position) * (width / 2) + pair : pair * kBlockPositions + position;
}

}  // namespace mk::cpu
