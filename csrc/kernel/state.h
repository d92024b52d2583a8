// A sequence's recurrent state: what its Gated DeltaNet layers remember. A new sequence's is all zeros.
//
// A pass does not know which of its rows will be kept. So a head's matrix stays at the last position that is certain,
// and the rows' updates go into a log beside it. The next pass applies those that were kept. To go back is then only
// to start from an earlier position, and neither the host nor the schedule needs to know where a matrix stands.
#pragma once

#include "kernel/shape.h"

namespace mk {

constexpr int kDeltaQuads = kMaxDeltaDim / 4;
constexpr int kTaps = 4;  // of the convolution

// matrix = matrix x decay + delta key^T
struct Update {
  static constexpr int kQuads = 2 * kDeltaQuads + 1;

  Quad key[kDeltaQuads];
  Quad delta[kDeltaQuads];
  Quad decay;  // only the first

  MK_INLINE float* deltas() { return reinterpret_cast<float*>(delta); }
};

class LayerState {
 public:
  MK_INLINE LayerState(const Shape& shape, u8* state, int recurrent_layer)
      : channels_(shape.delta_channels()),
        head_quads_(head_quads(shape)),
        memory_(state + recurrent_layer * bytes(shape)) {}

  static MK_INLINE constexpr u64 bytes(const Shape& shape) {
    return kInputs * shape.delta_channels() * sizeof(float) + shape.delta_heads * head_quads(shape) * sizeof(Quad);
  }

  // The convolution's input at one of the latest positions.
  MK_INLINE float* input(int position) const {
    return reinterpret_cast<float*>(memory_) + u32(position) % kInputs * channels_;
  }

  // The first position whose update the matrix lacks.
  MK_INLINE Quad* position(int head) const {
    return reinterpret_cast<Quad*>(memory_ + kInputs * channels_ * sizeof(float)) + head * head_quads_;
  }
  MK_INLINE Update* update(int head, int position) const {
    return reinterpret_cast<Update*>(this->position(head) + 1) + u32(position) % kMaxRows;
  }
  // [value_width][key_width / 4]
  MK_INLINE Quad* matrix(int head) const { return position(head) + 1 + kMaxRows * Update::kQuads; }

 private:
  static constexpr int kInputs = 16;
  static_assert(kInputs >= kMaxRows + kTaps - 1, "a pass must not write over the inputs that it reads");

  static MK_INLINE constexpr int head_quads(const Shape& shape) {
    return 1 + kMaxRows * Update::kQuads + shape.value_width() * shape.key_width() / 4;
  }

  int channels_;
  int head_quads_;
  u8* memory_;
};

// One head's work in one pass, in a worker's own memory.
struct DeltaStaging {
  Update logged[kMaxRows];
  Update fresh[kMaxRows];  // in place of delta: the value, and later the output. The second of `decay` is the rate
  Quad queries[kMaxRows][kDeltaQuads];
  Quad gates[kMaxRows][kDeltaQuads];
};

}  // namespace mk
