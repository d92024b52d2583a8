// Turns a checkpoint's matrix into tiles, as kernel/format.h describes them.
#pragma once

#include <optional>
#include <vector>

#include "kernel/format.h"

namespace mk::host {

using PairPosition = int (*)(Format format, int output, int pair);

struct Source {
  std::vector<const u16*> outputs;  // each output's weights, or null for zeros; a whole number of tiles
  int columns;
  const float* biases;  // one for each output, or null
};

inline u64 tiles_bytes(int outputs, int columns, Format format) {
  return u64(outputs / kTileOutputs) * ceil_div(columns, kUnitColumns) * unit_bytes(format);
}

// Fills `tiles` and returns Matrix::notes. Returns nothing if the matrix has too many outliers to be worth packing.
std::optional<std::vector<float>> pack(const Source& source, Format format, PairPosition position, u8* tiles,
                                       int threads);

}  // namespace mk::host
