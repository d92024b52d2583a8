// The order of weights in a unit on the CPU. A vector's lanes are outputs, so every vector width reads the same bytes
// and sums in the same order.
#pragma once

#include "kernel/format.h"

namespace mk::cpu {

// Where columns 2 * pair and 2 * pair + 1 of an output go, counted in pairs. Four columns of all outputs are adjacent.
// In a packed unit they are arranged so that interleaving bytes within 16-byte blocks puts the outputs in order.
constexpr int pair_position(Format format, int output, int pair) {
  const int within = format == Format::kPacked ? output / 4 * 8 + pair % 2 * 4 + output % 4 : pair % 2 * 16 + output;
  return pair / 2 * 32 + within;
}

}  // namespace mk::cpu
