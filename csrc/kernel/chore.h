// The argument of a prefill kernel. The host fills it in; monokernel/_core.pyi mirrors it.
//
// Prefill leaves the matrix products and attention to PyTorch. Everything between them is one of these chores.
#pragma once

#include "kernel/launch.h"

namespace mk {

enum class ChoreKind : int {
  kUnpack,  // tiles [start, start + count) of the matrix -> out [outputs][columns]
  kNorm,    // residual += in, if there is one; then the norm that `stage` reads -> out
  kGate,    // in, the gate and up outputs -> out, the activations
  kRotate,  // in, the QKV outputs of positions [start, start + count) -> out, the queries, and the cache
  kRecall,  // positions [start, start + count) of the cache -> out and values, each [position][KV head][head_width]
};

// `in`, `out` and `values` have a row for each of `count` tokens. `in` comes from a matrix product, without its bias.
struct Chore {
  Shape shape;
  Weights weights;
  Sequence sequence;
  Role role;
  ChoreKind kind;
  int layer;
  Stage stage;
  int start;
  int count;
  // Else bf16, in which a float16 matrix unpacks to twice its columns: each weight's leading bits, then its rest.
  bool float32;
  const void* in;
  void* out;
  void* values;
  float* residual;
};

}  // namespace mk
