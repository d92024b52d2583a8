// How a weight matrix is stored. The order of weights inside a unit is the platform's: see platform/*/layout.h.
//
// A matrix is a run of tiles, and a tile is a run of units of 16 outputs by 64 columns.
//
// A packed unit holds 12-bit codes. Each output's weights are divided by a power of two, so that the largest has the
// bf16 exponent field 15. The code is that bf16 without its top four exponent bits. The unit is the 1,024 low bytes,
// then 128 words of high bytes: word i has those of weights 4i to 4i+3 under kHighByteMask, and those of weights
// 512+4i to 512+4i+3 rotated right by four bits. A weight with no code is stored as zero and listed as an outlier.
//
// A quantised unit is 1,024 codes, then a note for each output of each group of columns: none, one or two groups.
#pragma once

#include "kernel/base.h"

namespace mk {

enum class Format : u16 {
  kPacked,
  kBf16,
  kFloat16,
  kFp8,       // e4m3, with only the output's scale
  kFp8Block,  // e4m3. A note is a float32 scale
  kInt4,      // (code - zero) x scale. A note is a float32 scale whose low byte is replaced by 16 x zero
  kInt4Fine,  // the same, in groups of 32
  kFp4,       // e2m1 in groups of 32. A note is one byte, the exponent field of a float32 scale
  kInt8,      // two's complement, with only the output's scale. The screen of the LM head has it
};
constexpr int kFormatCount = 9;

constexpr int kUnitColumns = 64;
constexpr int kUnitWeights = kTileOutputs * kUnitColumns;
constexpr u32 kHighByteMask = 0x87878787u;

MK_INLINE constexpr bool is_fp8(Format format) { return format == Format::kFp8 || format == Format::kFp8Block; }
MK_INLINE constexpr bool is_int4(Format format) { return format == Format::kInt4 || format == Format::kInt4Fine; }
MK_INLINE constexpr bool is_plain(Format format) { return format == Format::kBf16 || format == Format::kFloat16; }

MK_INLINE constexpr int code_bits(Format format) {
  return is_plain(format) ? 16 : format == Format::kPacked ? 12 : is_fp8(format) || format == Format::kInt8 ? 8 : 4;
}
MK_INLINE constexpr int unit_groups(Format format) {
  return format <= Format::kFp8 || format == Format::kInt8 ? 0 : format <= Format::kInt4 ? 1 : 2;
}
MK_INLINE constexpr int code_bytes(Format format) { return kUnitWeights * code_bits(format) / 8; }
MK_INLINE constexpr int note_bytes(Format format) { return format == Format::kFp4 ? 1 : 4; }
MK_INLINE constexpr int unit_bytes(Format format) {
  return code_bytes(format) + unit_groups(format) * kTileOutputs * note_bytes(format);
}

// A platform multiplies by a quantised code's value over this, which the output's scale restores.
MK_INLINE constexpr float code_divisor(Format format) { return is_fp8(format) ? 0x1p120f : is_int4(format) ? 64 : 1; }

// Calls body.template operator()<format>(). Only those of the set kFormats are compiled.
template <u32 kFormats, int kFirst = 0, class Body>
MK_INLINE void with_format(Format format, const Body& body) {
  constexpr u32 kLeft = kFormats >> kFirst;
  if constexpr (kLeft & 1)
    if (kLeft == 1 || format == Format(kFirst)) return body.template operator()<Format(kFirst)>();
  if constexpr (kLeft > 1) with_format<kFormats, kFirst + 1>(format, body);
}

// The bits of a note's scale, for a word or a vector of them.
template <class Bits>
MK_INLINE Bits scale_bits(Format format, Bits note) {
  return format == Format::kFp4 ? note << 23 : is_int4(format) ? note & 0xffffff00u : note;
}

// Rounds to the nearest e4m3, ties to even. Anything beyond 448, the largest, becomes that.
MK_INLINE u32 to_e4m3(float x) {
  const u32 bits = lesser(bit_cast<u32>(x) & 0x7fffffffu, bit_cast<u32>(448.f));
  const float size = bit_cast<float>(bits);
  const u32 subnormal = bit_cast<u32>(size + 0x1p14f) - bit_cast<u32>(0x1p14f);  // that sum counts in steps of 2^-9
  const u32 normal = ((bits + 0x7ffffu + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return (size < 0x1p-6f ? subnormal : normal) | (bit_cast<u32>(x) >> 24 & 0x80);
}

// Codes are tiny numbers, so every product's input is published multiplied by this. Finish divides it out.
constexpr float kInputScale = 0x1p64f;

// Listed by output, then by column.
struct Outlier {
  u32 column : 16;
  u32 value : 16;  // the checkpoint's bf16
  u32 output : 24;
  u32 rank : 8;  // how many of this output's outliers come before
};

struct Matrix {
  const u8* tiles;
  const float* notes;  // the four arrays below, back to back
  int outputs;         // a multiple of kTileOutputs
  Format format;
  bool shuffled;  // whether it has sources()

  MK_INLINE const float* scales() const { return notes; }
  MK_INLINE const float* biases() const { return notes + outputs; }
  // Tile t has outliers first_outliers()[t] up to first_outliers()[t + 1].
  MK_INLINE const u32* first_outliers() const { return reinterpret_cast<const u32*>(notes + 2 * outputs); }
  MK_INLINE const Outlier* outliers() const { return reinterpret_cast<const Outlier*>(notes + outliers_at(outputs)); }
  // A quantised matrix has no outliers. It may have, in their place, the input that each of its columns multiplies.
  MK_INLINE const u16* sources() const { return reinterpret_cast<const u16*>(outliers()); }

  static MK_INLINE constexpr int outliers_at(int outputs) {
    return 2 * outputs + (u32(outputs) / kTileOutputs + 4 & ~3u);
  }
};

}  // namespace mk
