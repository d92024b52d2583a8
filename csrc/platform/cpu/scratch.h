// A CPU worker's private memory: one product's input, widened to float32.
#pragma once

#include "kernel/launch.h"

namespace mk::cpu {

MK_INLINE constexpr int scratch_floats(const Shape& shape) {
  return kMaxRows * kUnitColumns * greater(shape.units(kQkv), greater(shape.units(kOutput), shape.units(kDown)));
}

}  // namespace mk::cpu
