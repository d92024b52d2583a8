// The threads of a prefill chore on the CPU. A gang is one thread, and takes a run of consecutive items.
#pragma once

#include "platform/cpu/pieces.h"
#include "platform/cpu/tile_product.h"

namespace mk {
inline namespace MK_TARGET {

class Crew {
 public:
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
    float values[kUnitColumns][kTileOutputs];
    if (format == Format::kPacked) decode<Format::kPacked>(unit, values);
    if (format == Format::kBf16) decode<Format::kBf16>(unit, values);
    if (format == Format::kFloat16) decode<Format::kFloat16>(unit, values);
    for (int output = 0; output < kTileOutputs; ++output)
      for (int column = 0; column < kUnitColumns; column += 8)
        visit(output, column, quad_of([&](int i) { return values[column + 2 * i][output]; }),
              quad_of([&](int i) { return values[column + 2 * i + 1][output]; }));
  }

 private:
  template <Format kFormat>
  static MK_INLINE void decode(const u8* unit, float (&values)[kUnitColumns][kTileOutputs]) {
    for (int column = 0; column < kUnitColumns; column += 4) {
      for (int vector = 0; vector < kLineVectors; ++vector) {
        Bits pairs[2];
        unpack_pairs<kFormat>(unit, column / kHalfColumns, column % kHalfColumns / 4, vector, pairs);
        for (int i = 0; i < 4; ++i)
          store_floats(&values[column + i][vector * kVectorLanes], widen<kFormat>(pairs[i / 2], i % 2));
      }
    }
  }

  Shape shape_;
  int index_;
  int count_;
};

}  // namespace MK_TARGET
}  // namespace mk
