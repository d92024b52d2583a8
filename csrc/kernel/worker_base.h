// What a worker is on every platform. docs/architecture.md lists the verbs that a platform adds.
#pragma once

#include "kernel/quad.h"
#include "kernel/watchdog.h"

namespace mk {

// One instance for each thread of the worker.
struct WorkerBase {
  const Launch& launch;
  const int index;
  Watchdog watchdog;
  u32 verdict = kFine;  // goes into the next vote
  int ballot_box = 0;

  MK_INLINE WorkerBase(const Launch& launch, int index) : launch(launch), index(index), watchdog(launch) {}
  MK_INLINE void report(u32 finding) { verdict = lesser(verdict, finding); }
};

// What turns a tile's raw sums, of its codes and of its outliers, into four outputs.
struct Finish {
  Quad scale{};
  Quad bias{};

  MK_INLINE void load(const Shape& shape, const Matrix& matrix, int output) {
    scale = load_quad(matrix.scales() + output);
    if (shape.biased) bias = load_quad(matrix.biases() + output);
  }

  // RMSNorm's 1/rms is a scalar, so it is applied after the product and costs no exchange.
  MK_INLINE Quad apply(const Shape& shape, Stage stage, Quad sum, Quad outliers, float squares) const {
    Quad y = madd(sum, scale, outliers * (1 / kInputScale));
    if (reads_stream(stage)) y = y * inverse_root(madd(squares, 1.f / shape.hidden, shape.norm_epsilon));
    return shape.biased ? y + bias : y;
  }
};

// A thread's part of one attention head: N pieces of eight elements. RoPE turns each even element with the odd one
// after it; the packer orders the projections' outputs to match.
template <int N>
struct HeadPieces {
  Quad even[N];
  Quad odd[N];
};

// A softmax-weighted sum so far: `sum` and `mass` are relative to exp(peak).
template <int N>
struct Blend {
  HeadPieces<N> sum;
  float peak;
  float mass;
};

}  // namespace mk
