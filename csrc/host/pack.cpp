#include "host/pack.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>

#include "host/threads.h"

namespace mk::host {
namespace {

constexpr int kUnitPairs = kUnitWeights / 2;
constexpr int kTopExponent = 15;
constexpr int kLargestShift = 190;  // keeps an output's scale finite
constexpr int kMostPerOutput = 256;
constexpr int kMostColumns = 1 << 16;
// Trained matrices have about one outlier in 10,000 weights. Near one in 300, a GPU's outlier warp falls behind.
constexpr int kWeightsPerOutlier = 512;
constexpr int kOutliersAlwaysAllowed = 64;

short exponent_of(u16 bf16) { return bf16 >> 7 & 0xff; }

// How far an output's exponents are lowered. Infinities and NaNs are outliers, and have no say.
short choose_shift(const u16* weights, int columns) {
  short top = 0;
  for (int i = 0; i < columns; ++i) top = std::max<short>(top, (exponent_of(weights[i]) + 1) & 0xff);
  return std::clamp(top - 1 - kTopExponent, 0, kLargestShift);
}

// Subnormal codes are left unused, since some matrix instructions flush them.
bool has_code(u16 weight, short shift) { return u16(exponent_of(weight) - shift - 1) < kTopExponent; }
bool is_zero(u16 weight) { return (weight & 0x7fff) == 0; }

class TilePacker {
 public:
  TilePacker(const Source& source, Format format, Layout layout)
      : source_(source),
        format_(format),
        width_(round_up(source.columns, kUnitColumns)),
        codes_(kTileOutputs * width_) {
    for (int output = 0; output < kTileOutputs; ++output)
      for (int pair = 0; pair < kUnitColumns / 2; ++pair)
        origins_[layout.code_position(format, output, 2 * pair) / 2] = output * width_ + 2 * pair;
  }

  // Returns false if one output has more outliers than can be ranked.
  bool pack(int tile, u8* to, float* scales, std::vector<Outlier>& outliers) {
    for (int i = 0; i < kTileOutputs; ++i) {
      const int output = tile * kTileOutputs + i;
      const u16* weights = static_cast<const u16*>(source_.outputs[output]);
      u16* codes = &codes_[i * width_];
      const short shift = weights && format_ == Format::kPacked ? choose_shift(weights, source_.columns) : 0;
      scales[output] = std::ldexp(1 / kInputScale, shift);
      if (!weights)
        std::fill_n(codes, source_.columns, 0);
      else if (format_ != Format::kPacked)
        std::copy_n(weights, source_.columns, codes);
      else if (!encode(output, weights, shift, codes, outliers))
        return false;
    }
    for (int column = 0; column < width_; column += kUnitColumns, to += unit_bytes(format_)) write_unit(column, to);
    return true;
  }

 private:
  bool encode(u32 output, const u16* weights, short shift, u16* __restrict codes,
              std::vector<Outlier>& outliers) const {
    u32 rank = 0;
    for (int first = 0; first < source_.columns; first += kUnitColumns) {
      const int end = std::min(first + kUnitColumns, source_.columns);
      u16 lost = 0;
      for (int i = first; i < end; ++i) {
        const u16 weight = weights[i], coded = -u16(has_code(weight, shift));
        codes[i] = (weight & 0x8000) | ((weight - (shift << 7)) & 0x7fff & coded);
        lost |= weight & ~coded;
      }
      if (is_zero(lost)) continue;
      for (int i = first; i < end; ++i) {
        if (has_code(weights[i], shift) || is_zero(weights[i])) continue;
        if (rank == kMostPerOutput) return false;
        outliers.push_back({u32(i), weights[i], output, rank++});
      }
    }
    return true;
  }

  void write_unit(int column, u8* __restrict to) const {
    u16 ordered[kUnitWeights];
    for (int pair = 0; pair < kUnitPairs; ++pair) std::memcpy(&ordered[2 * pair], &codes_[origins_[pair] + column], 4);
    if (format_ != Format::kPacked) {
      std::memcpy(to, ordered, sizeof ordered);
      return;
    }
    u8 high_bytes[kUnitWeights];
    for (int i = 0; i < kUnitWeights; ++i) to[i] = u8(ordered[i]), high_bytes[i] = ordered[i] >> 8;
    constexpr int kWords = kUnitWeights / 8;
    u32 high[2][kWords];
    std::memcpy(high, high_bytes, sizeof high);
    for (int i = 0; i < kWords; ++i) high[0][i] |= high[1][i] >> 4 | high[1][i] << 28;
    std::memcpy(to + kUnitWeights, high[0], sizeof high[0]);
  }

  const Source& source_;
  Format format_;
  int width_;
  std::vector<u16> codes_;
  std::array<int, kUnitPairs> origins_;
};

// For the quantised formats, whose codes and notes only need moving.
class CodePacker {
 public:
  CodePacker(const Source& source, Format format, Layout layout) : source_(source), format_(format), layout_(layout) {
    for (int i = 0; i < kUnitWeights; ++i)
      origins_[layout.code_position(format, i / kUnitColumns, i % kUnitColumns)] = i;
  }

  bool pack(int tile, u8* to, float* scales, std::vector<Outlier>&) const {
    const int first = tile * kTileOutputs, groups = unit_groups(format_), size = note_bytes(format_);
    for (int output = first; output < first + kTileOutputs; ++output)
      scales[output] = source_.scales[output] * (code_divisor(format_) / kInputScale);
    for (int unit = 0; unit * kUnitColumns < source_.columns; ++unit, to += unit_bytes(format_)) {
      u8 codes[kUnitWeights] = {};
      for (int i = 0; i < kTileOutputs; ++i) {
        const u8* from = static_cast<const u8*>(source_.outputs[first + i]);
        const int column = unit * kUnitColumns;
        if (from)
          std::copy_n(from + column, std::min(kUnitColumns, source_.columns - column), codes + i * kUnitColumns);
        for (int group = 0; group < groups; ++group) {
          const u32 note = from ? source_.notes[first + i][unit * groups + group] : 0;
          std::memcpy(to + code_bytes(format_) + layout_.note_position(format_, i, group) * size, &note, size);
        }
      }
      write_codes(codes, to);
    }
    return true;
  }

 private:
  void write_codes(const u8* codes, u8* __restrict to) const {
    if (code_bits(format_) == 8)
      for (int i = 0; i < kUnitWeights; ++i) to[i] = codes[origins_[i]];
    else
      for (int i = 0; i < kUnitWeights / 2; ++i) to[i] = codes[origins_[2 * i]] | codes[origins_[2 * i + 1]] << 4;
  }

  const Source& source_;
  Format format_;
  Layout layout_;
  std::array<u16, kUnitWeights> origins_;
};

}  // namespace

std::optional<std::vector<float>> pack(const Source& source, Format format, Layout layout, u8* tiles, int threads) {
  if (format == Format::kPacked && source.columns > kMostColumns) return std::nullopt;
  const int outputs = source.outputs.size(), count = outputs / kTileOutputs;
  const u64 tile_bytes = tiles_bytes(kTileOutputs, source.columns, format);
  const u64 allowed = std::max<u64>(kOutliersAlwaysAllowed, u64(outputs) * source.columns / kWeightsPerOutlier);

  std::vector<float> notes(Matrix::outliers_at(outputs));
  std::vector<std::vector<Outlier>> outliers(count);
  std::atomic<u64> found = 0;
  in_parallel(threads, [&](int thread) {
    const auto pack_share = [&](auto packer) {
      for (int tile = u64(count) * thread / threads; tile < int(u64(count) * (thread + 1) / threads); ++tile) {
        const bool fits = packer.pack(tile, tiles + tile * tile_bytes, notes.data(), outliers[tile]);
        if ((found += fits ? outliers[tile].size() : allowed + 1) > allowed) return;
      }
    };
    code_bits(format) <= 8 ? pack_share(CodePacker(source, format, layout))
                           : pack_share(TilePacker(source, format, layout));
  });
  if (found > allowed) return std::nullopt;

  if (source.biases) std::copy_n(source.biases, outputs, notes.begin() + outputs);
  notes.resize(notes.size() + found * sizeof(Outlier) / sizeof(float));
  u8* list = reinterpret_cast<u8*>(notes.data() + Matrix::outliers_at(outputs));
  u32 listed = 0;
  for (int tile = 0; tile < count; ++tile) {
    for (const Outlier& outlier : outliers[tile])
      std::memcpy(list + listed++ * sizeof outlier, &outlier, sizeof outlier);
    notes[2 * outputs + tile + 1] = bit_cast<float>(listed);
  }
  notes.resize(notes.size() + ceil_div(source.sources.size(), 2));
  std::ranges::copy(source.sources, reinterpret_cast<u16*>(notes.data() + Matrix::outliers_at(outputs)));
  return notes;
}

}  // namespace mk::host
