// The argument of a prefill kernel. The host fills it in; module_records.cpp mirrors it.
//
// Prefill leaves the matrix products and attention to PyTorch. Everything between them is one of these chores.
#pragma once

#include "kernel/launch.h"

namespace mk {

// Those with positions take [start, start + count).
enum class ChoreKind : int {
  kUnpack,      // tiles [start, start + count) of the matrix -> out [outputs][columns]
  kNorm,        // residual += in, if there is one; then the norm that `stage` reads -> out
  kGate,        // in, the gate and up outputs -> out, the activations
  kRotate,      // in, the QKV outputs -> out, the queries, and the cache
  kRecall,      // the cache -> out and values, each [position][KV head][head_width]
  kConvolve,    // in, the outputs of kDeltaIn -> values, in float32 [position][delta_channels]
  kRecur,       // values, and in, the float32 outputs of kDeltaRates -> the heads' outputs, in place of their values
  kGateHeads,   // values, and in as for kConvolve -> out, the input of kDeltaOut
  kKeepHidden,  // residual -> the pages
  kFuse,        // in, int32 tokens, and the pages of `target` -> out, the input of the stage kFuse
};

// `in`, `out` and `values` have a row for each of `count` tokens. `in` comes from a matrix product, without its bias.
struct Chore {
  Shape shape;
  Weights weights;
  Sequence sequence;
  Sequence target;
  u8* state;       // the recurrent state before `start`, which is only read
  u8* next_state;  // and after the last position
  Role role;
  ChoreKind kind;
  int layer;
  Stage stage;
  int start;
  int count;
  // Else bf16, in which a float16 matrix unpacks to twice its columns: each weight's leading bits, then its rest.
  bool float32;
  const void* in;
  const float* biases;  // of `in`, or null
  void* out;
  void* values;
  float* residual;
};

}  // namespace mk
