// The chores of a recurrent layer. They take the positions in order, as the step does, with every head's values side
// by side. The platform's Crew must be declared first.
#pragma once

#include "kernel/activations.h"
#include "kernel/delta_rule.h"
#include "kernel/kv_cache.h"

namespace mk {

template <class T>
MK_INLINE void convolve(const auto& crew, const Chore& chore) {
  const Shape shape = crew.shape();
  const Product<T> y(chore, shape, kDeltaIn);
  const int ordinal = layer_ordinal(shape, chore.weights, chore.layer), quads = shape.delta_channels() / 4;
  const LayerState before(shape, chore.state, ordinal), after(shape, chore.next_state, ordinal);
  crew.each_thread(chore.count * quads, [&](int item) {
    const int token = item / quads, channel = item % quads * 4;
    const Quad x = Convolution(shape, chore.weights, ordinal, channel).apply([&](int tap) {
      const int source = token + 1 - kTaps + tap;
      const Quad input = source < 0 ? load_quad(before.input(chore.start + source) + channel) : y.four(source, channel);
      if (token == chore.count - 1) write_four(after.input(chore.start + source) + channel, input);
      return input;
    });
    write_four(static_cast<float*>(chore.values) + u64(item) * 4, x);
  });
}

template <class Crew>
MK_INLINE void recur(const Crew& crew, const Chore& chore) {
  constexpr int kValues = Crew::kMatrixRows;
  const Shape shape = crew.shape();
  const int ordinal = layer_ordinal(shape, chore.weights, chore.layer), shares = shape.value_width() / kValues;
  const LayerState before(shape, chore.state, ordinal), after(shape, chore.next_state, ordinal);
  crew.template each_squad<kMatrixSquad>(shape.delta_heads * shares, [&]<class Squad>(const Squad& squad, int item) {
    const int head = item / shares, first = item % shares * kValues;
    const DeltaHead parts(shape, head);
    MatrixRows<kValues, Squad> matrix(shape, squad, first);
    typename MatrixRows<kValues, Squad>::Vector key, query;
    matrix.load(before.matrix(head));
    for (int position = load_written(before.position(head)); position < chore.start; ++position) {
      Update& logged = *before.update(head, position);
      matrix.share(key, [&](int i) { return logged.key[i]; });
      matrix.apply(key, logged.deltas() + first, logged.decay[0]);
    }
    MK_KEEP_LOOP
    for (int token = 0; token < chore.count; ++token) {
      float* x = static_cast<float*>(chore.values) + u64(token) * shape.delta_channels();
      const float* raw = static_cast<const float*>(chore.in) + u64(token) * shape.outputs(kDeltaRates) + head / 2 * 4;
      matrix.share(key, [&](int i) { return load_quad(x + parts.key + 4 * i); });
      matrix.share(query, [&](int i) { return load_quad(x + parts.query + 4 * i); });
      float values[kValues], deltas[kValues];
      for (int i = 0; i < kValues; ++i) values[i] = x[parts.value + first + i];
      matrix.advance(
          key, [at = &query]() -> auto& { return *at; }, Rates::of(shape, chore.weights, ordinal, head, load_quad(raw)),
          values, deltas);
      for (int i = 0; i < kValues && squad.leads(); ++i) x[parts.value + first + i] = values[i];
    }
    matrix.store(after.matrix(head));
    if (first == 0 && squad.leads()) store4(after.position(head), {{u32(chore.start + chore.count)}});
  });
}

template <class T>
MK_INLINE void gate_heads(const auto& crew, const Chore& chore) {
  const Shape shape = crew.shape();
  const Product<T> y(chore, shape, kDeltaIn);
  crew.template each_squad<32>(chore.count * shape.delta_heads, [&](const auto& squad, int item) {
    const int token = item / shape.delta_heads;
    const DeltaHead parts(shape, item % shape.delta_heads);
    const float* outputs = static_cast<const float*>(chore.values) + u64(token) * shape.delta_channels() + parts.value;
    T* out = static_cast<T*>(chore.out) + u64(item) * shape.value_width();
    const auto gate = [&](int i) { return y.four(token, parts.gate + 4 * i); };
    gate_head(
        shape, chore.weights, layer_ordinal(shape, chore.weights, chore.layer), squad,
        [&](int i) { return load_quad(outputs + 4 * i); }, gate, [&](int i, Quad x) { write_four(out + 4 * i, x); });
  });
}

}  // namespace mk
