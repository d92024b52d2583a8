// A CPU worker's private memory: one product's input, widened to float32.
#pragma once

#include "kernel/launch.h"

namespace mk::cpu {

MK_INLINE constexpr int scratch_floats(const Launch& launch) {
  int units = 0;
  for (const Instance& instance : launch.instances)
    for (int stage = 0; stage < kLayerStages; ++stage) units = greater(units, instance.shape.units(Stage(stage)));
  return kMaxRows * kUnitColumns * units;
}

}  // namespace mk::cpu
