// Turns a checkpoint's matrix into tiles, as kernel/format.h describes them.
#pragma once

#include <optional>
#include <vector>

#include "kernel/format.h"

namespace mk::host {

// A platform's order inside a unit.
struct Layout {
  int (*code_position)(Format format, int output, int column);
  int (*note_position)(Format format, int output, int group);
};

// Each list has an entry for each output, of a whole number of tiles.
struct Source {
  std::vector<const void*> outputs;  // its weights, or null for zeros. Quantised codes take a byte each
  int columns;
  const float* biases;  // or null

  // For a quantised format.
  std::vector<const u32*> notes = {};  // one for each group of each unit
  const float* scales = nullptr;
  std::vector<u16> sources = {};  // Matrix::sources(), if there are any
};

inline u64 tiles_bytes(int outputs, int columns, Format format) {
  return u64(outputs / kTileOutputs) * ceil_div(columns, kUnitColumns) * unit_bytes(format);
}

// Fills `tiles` and returns Matrix::notes. Returns nothing if the matrix has too many outliers to be worth packing.
std::optional<std::vector<float>> pack(const Source& source, Format format, Layout layout, u8* tiles, int threads);

}  // namespace mk::host
