// A CPU worker's private memory.
#pragma once

#include "kernel/launch.h"

namespace mk::cpu {

// In quads: the residual stream of every row, then one product's input.
MK_INLINE constexpr int residual_quads(const Shape& shape) { return kMaxRows * shape.stream_width() / 4; }
MK_INLINE constexpr int scratch_quads(const Shape& shape) {
  const int units = greater(shape.units(kQkv), greater(shape.units(kOutput), shape.units(kDown)));
  return residual_quads(shape) + kMaxRows * units * kUnitColumns / 4;
}

}  // namespace mk::cpu
