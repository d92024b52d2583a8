// The part of monokernel._core that packs and quantises weights.
#include "host/pack.h"
#include "host/python.h"
#include "host/quantise.h"
#include "host/threads.h"
#include "platform/amd/layout.h"
#include "platform/cpu/layout.h"
#include "platform/nvidia/layout.h"

namespace mk::python {
namespace {

enum class Platform { kCpu, kNvidia, kAmd };

host::Layout layout_of(Platform platform) {
  if (platform == Platform::kCpu) return {cpu::code_position, cpu::note_position};
  if (platform == Platform::kAmd) return {amd::code_position, amd::note_position};
  return {nvidia::code_position, nvidia::note_position};
}

// The rows of the stacked parts in a new order. An index of -1 gives null.
template <class T>
std::vector<const T*> pick_rows(const std::vector<Array<T>>& parts, const Array<int>& order, py::ssize_t width) {
  std::vector<const T*> stacked, picked;
  for (const auto& part : parts) {
    if (part.ndim() != 2 || part.shape(1) != width) throw py::value_error("a part has another width");
    for (py::ssize_t i = 0; i < part.shape(0); ++i) stacked.push_back(part.data() + i * width);
  }
  for (py::ssize_t i = 0; i < order.size(); ++i) picked.push_back(order.at(i) < 0 ? nullptr : stacked.at(order.at(i)));
  return picked;
}

template <class T>
host::Source source_of(const std::vector<Array<T>>& parts, const Array<int>& order,
                       const std::optional<Array<float>>& biases) {
  if (order.size() % kTileOutputs || (biases && biases->size() != order.size()))
    throw py::value_error("the order and the biases differ in size");
  const int columns = parts.at(0).shape(1);
  const auto rows = pick_rows(parts, order, columns);
  return {{rows.begin(), rows.end()}, columns, biases ? biases->data() : nullptr};
}

std::optional<Array<float>> fill(const host::Source& source, Format format, Platform platform, Array<u8>& tiles,
                                 int threads) {
  if (u64(tiles.size()) != host::tiles_bytes(source.outputs.size(), source.columns, format))
    throw py::value_error("the tiles have another size");
  u8* to = tiles.mutable_data();
  const auto notes = [&] {
    WithoutGil unlocked;
    return host::pack(source, format, layout_of(platform), to, threads);
  }();
  if (!notes) return std::nullopt;
  return Array<float>(notes->size(), notes->data());
}

std::optional<Array<float>> pack(const std::vector<Array<u16>>& parts, const Array<int>& order,
                                 const std::optional<Array<float>>& biases, Format format, Platform platform,
                                 Array<u8> tiles, int threads) {
  if (code_bits(format) <= 8) throw py::value_error("this format has codes");
  return fill(source_of(parts, order, biases), format, platform, tiles, threads);
}

Array<float> pack_codes(const std::vector<Array<u8>>& parts, const std::vector<Array<u32>>& notes,
                        const Array<int>& order, const Array<float>& scales, const std::optional<Array<float>>& biases,
                        const std::vector<u16>& sources, Format format, Platform platform, Array<u8> tiles,
                        int threads) {
  if (code_bits(format) > 8 || scales.size() != order.size())
    throw py::value_error("the format or the scales are wrong");
  host::Source source = source_of(parts, order, biases);
  source.notes = pick_rows(notes, order, ceil_div(source.columns, kUnitColumns) * unit_groups(format));
  source.scales = scales.data(), source.sources = sources;
  return fill(source, format, platform, tiles, threads).value();
}

// Returns the codes, the scales and the zeros. `factors` are for int4.
py::tuple quantise(const Array<u16>& weights, const Array<float>& factors, Format format, int threads) {
  const py::ssize_t outputs = weights.shape(0), columns = weights.shape(1);
  const py::ssize_t groups = is_int4(format) ? ceil_div(columns, kUnitColumns) : 1;
  if (factors.size() != columns) throw py::value_error("there must be a factor for each column");
  Array<u8> codes({outputs, columns});
  Array<float> scales({outputs, groups}), zeros({outputs, groups});
  {
    WithoutGil unlocked;
    host::in_parallel(threads, [&](int thread) {
      for (py::ssize_t i = outputs * thread / threads; i < outputs * (thread + 1) / threads; ++i) {
        if (is_int4(format))
          host::quantise_int4(weights.data(i), factors.data(), columns, codes.mutable_data(i), scales.mutable_data(i),
                              zeros.mutable_data(i));
        else
          *scales.mutable_data(i) = host::quantise_fp8(weights.data(i), columns, codes.mutable_data(i)),
          *zeros.mutable_data(i) = 0;
      }
    });
  }
  return py::make_tuple(codes, scales, zeros);
}

}  // namespace

void bind_weights(py::module_& module) {
  py::enum_<Format>(module, "Format")
      .value("PACKED", Format::kPacked)
      .value("BF16", Format::kBf16)
      .value("FLOAT16", Format::kFloat16)
      .value("FP8", Format::kFp8)
      .value("FP8_BLOCK", Format::kFp8Block)
      .value("INT4", Format::kInt4)
      .value("INT4_FINE", Format::kInt4Fine)
      .value("FP4", Format::kFp4)
      .value("INT8", Format::kInt8);
  py::enum_<Platform>(module, "Layout")
      .value("CPU", Platform::kCpu)
      .value("NVIDIA", Platform::kNvidia)
      .value("AMD", Platform::kAmd);
  module.attr("UNIT_COLUMNS") = kUnitColumns;
  module.def("code_bits", code_bits);
  module.def("unit_groups", unit_groups);
  module.def("tiles_bytes", host::tiles_bytes);
  module.def("code_position", [](Platform platform, Format format, int output, int column) {
    return layout_of(platform).code_position(format, output, column);
  });
  using namespace py::literals;
  module.def("pack", pack, "parts"_a, "order"_a, "biases"_a, "format"_a, "layout"_a, "tiles"_a.noconvert(),
             "threads"_a);
  module.def("pack_codes", pack_codes, "parts"_a, "notes"_a, "order"_a, "scales"_a, "biases"_a, "sources"_a, "format"_a,
             "layout"_a, "tiles"_a.noconvert(), "threads"_a);
  module.def("quantise", quantise);
}

}  // namespace mk::python
