// A matrix in any format, with a plain statement of what its weights are.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "platform.h"

namespace mk {

struct TestMatrix {
  int columns = 0;
  Format format = Format::kPacked;
  std::vector<u16> bits;
  std::vector<float> biases;

  // By input, whichever column multiplies it.
  double weight(int output, int input) const {
    const int at = output * columns + input;
    if (!values_.empty()) return values_[at];
    return format == Format::kFloat16 ? low_float16(bits[at]) : low_bf16(bits[at]);
  }

  // Takes random codes, every one of them, with random notes.
  void quantise(Format quantised, bool shuffled, std::mt19937& random) {
    format = quantised;
    sources_.resize(shuffled ? columns : 0);
    std::iota(sources_.begin(), sources_.end(), 0);
    std::ranges::shuffle(sources_, random);
    codes_.resize(bits.size()), values_.resize(bits.size()), scales_.clear(), notes_.clear();
    const int group = unit_groups(format) ? kUnitColumns / unit_groups(format) : columns;
    for (size_t output = 0; output < biases.size(); ++output) {
      scales_.push_back(std::ldexp(1 + random() % 3, code_bits(format) == 8 ? -12 : -7));
      double scale = 1, zero = 0;
      for (int column = 0; column < round_up(columns, kUnitColumns); ++column) {
        if (unit_groups(format) && column % group == 0) {
          scale = format == Format::kFp4 ? std::ldexp(1, random() % 3) / 2 : (128 + random() % 128) / 256.;
          zero = is_int4(format) ? random() % 256 / 16. : 0;
          const u32 word = bit_cast<u32>(float(scale));
          notes_.push_back(format == Format::kFp4 ? word >> 23 : word | u32(16 * zero));
        }
        if (column >= columns) continue;
        const u32 code = codes_[output * columns + column] =
            is_fp8(format) ? random() % 127 + random() % 2 * 128 : random() % (1 << code_bits(format));
        values_[output * columns + (shuffled ? sources_[column] : column)] =
            (value(code) - zero) * scale * scales_.back();
      }
    }
  }

  Matrix pack() {
    const size_t outputs = biases.size();
    host::Source source{{}, columns, biases.data(), {}, scales_.data(), sources_};
    for (size_t output = 0; output < outputs; ++output) {
      source.outputs.push_back(codes_.empty() ? static_cast<void*>(&bits[output * columns])
                                              : &codes_[output * columns]);
      source.notes.push_back(notes_.data() + output * notes_.size() / outputs);
    }
    tiles_.resize(host::tiles_bytes(outputs, columns, format) / sizeof(Words));
    u8* bytes = reinterpret_cast<u8*>(tiles_.data());
    packed_notes_ = host::pack(source, format, kLayout, bytes, 2).value();
    return {bytes, packed_notes_.data(), int(outputs), format, !sources_.empty()};
  }

 private:
  double value(u32 code) const {
    if (is_int4(format)) return code;
    if (format == Format::kInt8) return static_cast<signed char>(code);
    const int fraction_bits = is_fp8(format) ? 3 : 1, bias = is_fp8(format) ? 7 : 1,
              sign = 1 << (code_bits(format) - 1);
    const int exponent = code % sign >> fraction_bits, fraction = code % (1 << fraction_bits);
    const double size =
        std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0), std::max(exponent, 1) - bias - fraction_bits);
    return code & sign ? -size : size;
  }

  std::vector<u8> codes_;
  std::vector<u32> notes_;
  std::vector<float> scales_;
  std::vector<u16> sources_;
  std::vector<double> values_;
  std::vector<Words> tiles_;
  std::vector<float> packed_notes_;
};

}  // namespace mk
