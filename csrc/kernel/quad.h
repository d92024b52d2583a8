// Arithmetic on four floats. The platform's scalar verbs must be declared first.
//
// The kernel is compiled without contraction and fuses only through madd(), so a value's bits never depend on which
// inlined copy of a function computed it.
#pragma once

#include "kernel/shape.h"

namespace mk {

template <class F>
MK_INLINE Quad quad_of(F element) {
  return {{element(0), element(1), element(2), element(3)}};
}

MK_INLINE Quad operator+(Quad a, Quad b) { return {{a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]}}; }
MK_INLINE Quad operator*(Quad a, Quad b) { return {{a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]}}; }
MK_INLINE Quad all(float x) { return {{x, x, x, x}}; }
MK_INLINE Quad operator*(Quad a, float b) { return a * all(b); }
MK_INLINE Quad madd(Quad a, Quad b, Quad c) {
  return {{madd(a[0], b[0], c[0]), madd(a[1], b[1], c[1]), madd(a[2], b[2], c[2]), madd(a[3], b[3], c[3])}};
}
MK_INLINE float greatest(Quad a) { return greater(greater(a[0], a[1]), greater(a[2], a[3])); }
MK_INLINE float total(Quad a) { return (a[0] + a[2]) + (a[1] + a[3]); }

// Eight bf16 values are a quad of even elements and a quad of odd ones.
MK_INLINE Quad evens(Words w) { return {{low_bf16(w[0]), low_bf16(w[1]), low_bf16(w[2]), low_bf16(w[3])}}; }
MK_INLINE Quad odds(Words w) { return {{high_bf16(w[0]), high_bf16(w[1]), high_bf16(w[2]), high_bf16(w[3])}}; }
MK_INLINE Words to_bf16(Quad even, Quad odd) {
  return {{to_bf16(even[0], odd[0]), to_bf16(even[1], odd[1]), to_bf16(even[2], odd[2]), to_bf16(even[3], odd[3])}};
}

MK_INLINE Quad from_bf16(u32 first, u32 second) {
  return {{low_bf16(first), high_bf16(first), low_bf16(second), high_bf16(second)}};
}

// Eight consecutive elements.
struct Eight {
  Quad even;
  Quad odd;

  static MK_INLINE Eight of(Quad first, Quad second) {
    return {{{first[0], first[2], second[0], second[2]}}, {{first[1], first[3], second[1], second[3]}}};
  }
  static MK_INLINE Eight of(Words bf16) { return {evens(bf16), odds(bf16)}; }
  MK_INLINE Quad first() const { return {{even[0], odd[0], even[1], odd[1]}}; }
  MK_INLINE Quad second() const { return {{even[2], odd[2], even[3], odd[3]}}; }
  MK_INLINE Eight operator+(const Eight& other) const { return {even + other.even, odd + other.odd}; }
  MK_INLINE Eight operator*(const Eight& other) const { return {even * other.even, odd * other.odd}; }
  MK_INLINE Eight operator*(float factor) const { return {even * factor, odd * factor}; }
};

MK_INLINE float times_sigmoid(float x, float logit) { return quotient(x, 1 + exponential(-logit)); }
MK_INLINE Quad times_sigmoid(Quad x, Quad logits) {
  return quad_of([&](int i) { return times_sigmoid(x[i], logits[i]); });
}
MK_INLINE Quad silu(Quad x) { return times_sigmoid(x, x); }

// Turns `ups` into the feed-forward's activations. The clamps are comparisons, which let a NaN through. The branches
// are outside the loops, so that those vectorise.
template <int N>
MK_INLINE void activate(const Shape& shape, float (&gates)[N], float (&ups)[N]) {
  if (const float limit = shape.gate_limit) {
    MK_SIMD
    for (int i = 0; i < N; ++i) {
      gates[i] = gates[i] > limit ? limit : gates[i];
      ups[i] = (ups[i] > limit ? limit : ups[i] < -limit ? -limit : ups[i]) + 1;
    }
  }
  const auto with_slope = [&](auto slope) MK_LAMBDA {
    MK_SIMD
    for (int i = 0; i < N; ++i) ups[i] *= times_sigmoid(gates[i], gates[i] * slope(gates[i]));
  };
  if (shape.gelu)
    with_slope([](float gate) { return madd(gate * gate, 0.0713548163f, 1.5957691216f); });
  else
    with_slope([slope = shape.gate_slope](float) { return slope; });
}

// An integer that orders as the float does, and back.
MK_INLINE u32 ordinal(float x) { return bit_cast<u32>(x) ^ (x < 0 ? ~0u : 1u << 31); }
MK_INLINE float from_ordinal(u32 n) { return bit_cast<float>(n ^ (n >> 31 ? 1u << 31 : ~0u)); }

// Combines an array's elements as a tree, which is a short chain and a fixed order.
template <int N, class Combine>
MK_INLINE float fold(const float* values, Combine combine) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    float halved[N / 2];
    MK_UNROLL
    for (int i = 0; i < N / 2; ++i) halved[i] = combine(values[i], values[i + N / 2]);
    return fold<N / 2>(halved, combine);
  }
}

MK_INLINE Quad load_quad(const float* constant) { return bit_cast<Quad>(load_constant4(constant)); }
MK_INLINE Quad written_quad(const void* from) { return bit_cast<Quad>(load_written4(from)); }

}  // namespace mk
