// A CPU worker's private memory: one product's input, in float32 and as it came.
#pragma once

#include "kernel/launch.h"

namespace mk::cpu {

MK_INLINE constexpr int input_count(const Launch& launch) {
  int units = 0;
  for (const Instance& instance : launch.instances)
    for (int stage = 0; stage < kLayerStages; ++stage) units = greater(units, instance.shape.units(Stage(stage)));
  return kMaxRows * kUnitColumns * units;
}

MK_INLINE constexpr int scratch_floats(const Launch& launch) { return input_count(launch) / 2 * 3; }

}  // namespace mk::cpu
