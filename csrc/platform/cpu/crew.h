// The threads of a prefill chore on the CPU. A gang is one thread, and takes a run of consecutive items.
#pragma once

#include "platform/cpu/pieces.h"
#include "platform/cpu/unit.h"

namespace mk {
inline namespace MK_TARGET {

class Crew {
 public:
  static constexpr Shape kWidest = kEveryStage;
  static constexpr int kMatrixRows = 4;

  MK_INLINE Crew(const Shape& shape, int index, int count) : shape_(shape), index_(index), count_(count) {}

  MK_INLINE const Shape& shape() const { return shape_; }

  template <class Body>
  MK_INLINE void each_thread(int count, Body body) const {
    for (int i = u64(count) * index_ / count_, end = u64(count) * (index_ + 1) / count_; i < end; ++i) body(i);
  }
  template <class Body>
  MK_INLINE void each_team(int count, Body body) const {
    each_thread(count, [&](int i) { body(Team(shape_), i); });
  }
  template <int, class Body>
  MK_INLINE void each_squad(int count, Body body) const {
    each_thread(count, [&](int i) { body(Squad(), i); });
  }
  template <class Body>
  MK_INLINE void each_gang(int count, Body body) const {
    each_thread(count, body);
  }
  template <class Body>
  MK_INLINE void each_member(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(i);
  }
  MK_INLINE float sum(float part) const { return part; }
  MK_INLINE void synchronize() const {}

  template <class Visit>
  MK_INLINE void decode_unit(Format format, const u8* unit, Visit visit) const {
    Decoded decoded;
    with_format<kFormats>(format, [&]<Format kFormat>() { decode<kFormat>(unit, decoded); });
    for (int output = 0; output < kTileOutputs; ++output)
      for (int column = 0; column < kUnitColumns; column += 8)
        visit(output, column, quad_of([&](int i) { return decoded.values[column + 2 * i][output]; }),
              quad_of([&](int i) { return decoded.values[column + 2 * i + 1][output]; }),
              decoded.scales[column / kHalfColumns][output]);
  }

 private:
  struct Decoded {
    float values[kUnitColumns][kTileOutputs];
    float scales[2][kTileOutputs];
  };

  template <Format kFormat>
  static void decode(const u8* unit, Decoded& to) {
    for (int part = 0; part < 2 * kLineVectors; ++part) {
      const int half = part / kLineVectors, vector = part % kLineVectors, output = vector * kVectorLanes;
      const Group<kFormat> group(unit, half, vector);
      store_floats(&to.scales[half][output], group.scale);
      for (int step = 0; step < kHalfColumns / 4; ++step) {
        Columns<kFormat> columns;
        columns.load(unit, half, step, vector);
        MK_UNROLL
        for (int i = 0; i < 4; ++i)
          store_floats(&to.values[half * kHalfColumns + 4 * step + i][output],
                       is_int4(kFormat) ? columns.column(i) * int4_factor(i) + group.minus_zero : columns.column(i));
      }
    }
  }

  Shape shape_;
  int index_;
  int count_;
};

}  // namespace MK_TARGET
}  // namespace mk
