// Quantises bf16 weights at load, with no calibration data.
#pragma once

#include "kernel/format.h"

namespace mk::host {

// Both take one output's weights, and write a code for each. A NaN or an infinity gives a scale that is not finite.

// To e4m3. Returns the scale.
float quantise_fp8(const u16* weights, int columns, u8* codes);

// Weight x factor to 4 bits, with a scale and a zero for each kUnitColumns.
void quantise_int4(const u16* weights, const float* factors, int columns, u8* codes, float* scales, float* zeros);

}  // namespace mk::host
