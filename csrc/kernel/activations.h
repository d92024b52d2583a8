// Prefill's activations in memory, as float32 or as bf16. The platform's verbs must be declared first.
#pragma once

#include "kernel/chore.h"
#include "kernel/quad.h"

namespace mk {

MK_INLINE Eight read(const float* from) {
  return Eight::of(reinterpret_cast<const Quad*>(from)[0], reinterpret_cast<const Quad*>(from)[1]);
}
MK_INLINE Eight read(const u16* from) { return Eight::of(*reinterpret_cast<const Words*>(from)); }
MK_INLINE void write(float* to, const Eight& x) {
  reinterpret_cast<Quad*>(to)[0] = x.first(), reinterpret_cast<Quad*>(to)[1] = x.second();
}
MK_INLINE void write(u16* to, const Eight& x) { *reinterpret_cast<Words*>(to) = to_bf16(x.even, x.odd); }
MK_INLINE void write_four(float* to, Quad x) { *reinterpret_cast<Quad*>(to) = x; }
MK_INLINE void write_four(u16* to, Quad x) { store2(to, to_bf16(x[0], x[1]), to_bf16(x[2], x[3])); }
MK_INLINE void write_one(float* to, u32 bf16) { *to = low_bf16(bf16); }
MK_INLINE void write_one(u16* to, u32 bf16) { *to = u16(bf16); }

// The outputs of a matrix product, with their biases.
template <class T>
struct Product {
  const T* values;
  const float* biases;
  int outputs;

  MK_INLINE Product(const Chore& chore, const Shape& shape, Stage stage)
      : values(static_cast<const T*>(chore.in)),
        biases(shape.biased ? chore.biases : nullptr),
        outputs(shape.outputs(stage)) {}

  MK_INLINE Eight at(int token, int output) const {
    const Eight y = read(values + u64(token) * outputs + output);
    return biases ? y + read(biases + output) : y;
  }
  MK_INLINE Quad four(int token, int output) const {
    const Eight y = at(token, output / 8 * 8);
    return output % 8 ? y.second() : y.first();
  }
};

}  // namespace mk
