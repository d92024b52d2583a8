// A row's input: its token's embedding, and for a multi-token head the hidden state of the position before as well.
// For the step and for prefill. The platform's verbs must be declared first.
#pragma once

#include "kernel/launch.h"
#include "kernel/quad.h"

namespace mk {

MK_INLINE Quad embedded(const Shape& shape, const Weights& weights, int token, int output) {
  // The two models may pad their vocabularies differently.
  const u16* values = weights.embedding + u64(lesser(token, shape.vocabulary - 1)) * shape.stream_width() + output;
  const u32 a = load_constant(values), b = load_constant(values + 2);
  if (!shape.float16_embedding) return from_bf16(a, b) * shape.embedding_scale;
  return Quad{{low_float16(a), high_float16(a), low_float16(b), high_float16(b)}} * shape.embedding_scale;
}

// The target's pages keep it, so the head can fall behind, and finds it after a cached prefix.
MK_INLINE u16* hidden_state(const Shape& shape, const Sequence& target, u32 position) {
  return reinterpret_cast<u16*>(load_pointer(target.pages + position / kPagePositions)) +
         position % kPagePositions * shape.stream_width();
}

// It lacks the last norm's 1/rms, which the head's own norm would undo.
MK_INLINE void keep_hidden(const Shape& shape, const Weights& weights, const Sequence& target, int position, int output,
                           Quad residual) {
  const Quad x = residual * load_quad(weights.hidden_gains + output);
  store2(hidden_state(shape, target, position) + output, to_bf16(x[0], x[1]), to_bf16(x[2], x[3]));
}

// Calls emit(column, four values) over one normalised half of a multi-token head's input.
template <class Squad, class Emit>
MK_INLINE void fuse_half(const Shape& shape, const Weights& weights, const Sequence& target, const Squad& squad,
                         int token, int position, int half, Emit emit) {
  constexpr int kAtOnce = 8, kStride = 4 * Squad::kSize;
  const int width = shape.stream_width();
  const u16* hidden = hidden_state(shape, target, position - 1);
  const auto sweep = [&](auto visit) {
    MK_KEEP_LOOP
    for (int first = 4 * squad.member; first < width; first += kAtOnce * kStride) {
      Quad x[kAtOnce];
      MK_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int at = lesser(first + i * kStride, width - 4);
        x[i] = half ? from_bf16(load_written(hidden + at), load_written(hidden + at + 2))
                    : embedded(shape, weights, token, at);
      }
      MK_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        if (first + i * kStride < width) visit(first + i * kStride, x[i]);
    }
  };
  Quad squares{};
  sweep([&](int, Quad x) { squares = madd(x, x, squares); });
  const float scale = inverse_root(madd(squad.sum(total(squares)), 1.f / shape.hidden, shape.norm_epsilon));
  const float* gains = weights.hidden_gains + (1 + half) * width;
  if (squad.live) sweep([&](int at, Quad x) { emit(half * width + at, x * scale * load_quad(gains + at)); });
}

}  // namespace mk
