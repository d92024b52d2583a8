#include "host/quantise.h"

#include <algorithm>

namespace mk::host {
namespace {

constexpr float kLargestE4m3 = 448, kLargestCode = 15;
constexpr float kLeastScale = 1e-30f;
constexpr int kRefits = 3;

float nearest_integer(float x) { return x + 0x1.8p23f - 0x1.8p23f; }

// A group's sixteen levels: (code - zero) x scale.
struct Grid {
  float scale;
  float zero;

  float code(float weight, float inverse) const {
    return nearest_integer(lesser(greater(0.f, weight * inverse + zero), kLargestCode));
  }
};

// The least-squares grid for the codes that `grid` gives.
Grid refit(const Grid& grid, const float* weights, int count) {
  const float inverse = 1 / grid.scale;
  float codes = 0, squares = 0, products = 0, sum = 0;
#pragma omp simd reduction(+ : codes, squares, products, sum)
  for (int i = 0; i < count; ++i) {
    const float code = grid.code(weights[i], inverse);
    codes += code, squares += code * code, products += code * weights[i], sum += weights[i];
  }
  const float spread = count * squares - codes * codes, scale = (count * products - codes * sum) / spread;
  if (!(spread > 0 && scale > kLeastScale)) return grid;
  const float zero = (codes - sum / scale) / count;
  return zero >= 0 && zero <= kLargestCode ? Grid{scale, zero} : grid;
}

// Starts from the group's range, and rounds the result as a note holds it.
Grid fit(const float* weights, int count) {
  float low = 0, high = 0, poison = 0;
#pragma omp simd reduction(min : low) reduction(max : high) reduction(+ : poison)
  for (int i = 0; i < count; ++i)
    low = lesser(low, weights[i]), high = greater(high, weights[i]), poison += weights[i] * 0;
  const float scale = greater((high - low) / kLargestCode, kLeastScale);
  Grid grid{scale, -low / scale};
  for (int round = 0; round < kRefits; ++round) grid = refit(grid, weights, count);
  return {bit_cast<float>(scale_bits(Format::kInt4, bit_cast<u32>(grid.scale))) + poison,
          nearest_integer(16 * grid.zero) / 16};
}

}  // namespace

float quantise_fp8(const u16* weights, int columns, u8* codes) {
  short top = 0;
  for (int i = 0; i < columns; ++i) top = std::max<short>(top, weights[i] & 0x7fff);
  const float scale = greater(low_bf16(top) / kLargestE4m3, kLeastScale), inverse = 1 / scale;
  MK_SIMD
  for (int i = 0; i < columns; ++i) codes[i] = to_e4m3(low_bf16(weights[i]) * inverse);
  return scale;
}

void quantise_int4(const u16* weights, const float* factors, int columns, u8* codes, float* scales, float* zeros) {
  for (int first = 0; first < columns; first += kUnitColumns) {
    const int count = std::min(kUnitColumns, columns - first);
    float group[kUnitColumns];
    for (int i = 0; i < count; ++i) group[i] = low_bf16(weights[first + i]) * factors[first + i];
    const Grid grid = fit(group, count);
    const float inverse = 1 / grid.scale;
    MK_SIMD
    for (int i = 0; i < count; ++i) codes[first + i] = int(grid.code(group[i], inverse));
    *scales++ = grid.scale, *zeros++ = grid.zero;
  }
}

}  // namespace mk::host
