// A CPU worker's private memory: one product's input, in the forms that Inputs lists.
#pragma once

#include "kernel/launch.h"

namespace mk::cpu {

MK_INLINE constexpr int input_count(const Launch& launch) {
  int units = 0;
  for (const Instance& instance : launch.instances)
    for (int stage = 0; stage < kLayerStages; ++stage) units = greater(units, instance.shape.units(Stage(stage)));
  return kMaxRows * kUnitColumns * units;
}

MK_INLINE constexpr int scratch_floats(const Launch& launch) { return 2 * input_count(launch); }

}  // namespace mk::cpu
