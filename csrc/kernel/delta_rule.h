// The arithmetic of a Gated DeltaNet layer, for the step and for prefill. The platform's verbs must be declared first.
#pragma once

#include "kernel/launch.h"
#include "kernel/quad.h"
#include "kernel/state.h"

namespace mk {

constexpr int kMatrixSquad = 8;

// Where a head's parts are among the outputs of kDeltaIn.
struct DeltaHead {
  int query;
  int key;
  int value;
  int gate;
  bool owns_key;  // of the heads that share it

  MK_INLINE DeltaHead(const Shape& shape, u32 head) {
    const u32 group = shape.delta_heads / shape.delta_key_heads, keys = shape.delta_key_heads * shape.key_width();
    query = head / group * shape.key_width(), key = keys + query;
    value = 2 * keys + head * shape.value_width(), gate = value + shape.columns(kDeltaOut);
    owns_key = head % group == 0;
  }
};

// Four channels of the causal convolution. The constructor only loads, so it can run ahead of a wait.
class Convolution {
 public:
  MK_INLINE Convolution(const Shape& shape, const Weights& weights, int recurrent_layer, int channel) {
    MK_UNROLL
    for (int tap = 0; tap < kTaps; ++tap)
      taps_[tap] = load_quad(weights.taps + (recurrent_layer * kTaps + tap) * shape.delta_channels() + channel);
  }

  // input(0) is the oldest.
  template <class Input>
  MK_INLINE Quad apply(Input input) const {
    Quad sum{};
    MK_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) sum = madd(input(tap), taps_[tap], sum);
    return silu(sum);
  }

 private:
  Quad taps_[kTaps];
};

// How much of a head's matrix a position keeps, and how strongly it writes.
struct Rates {
  float decay;
  float strength;

  // `raw` has the outputs of kDeltaRates for this head and its neighbour.
  static MK_INLINE Rates of(const Shape& shape, const Weights& weights, int recurrent_layer, int head, Quad raw) {
    const float* constants = weights.decays + 2 * (recurrent_layer * shape.delta_heads + head);
    const float step = (head % 2 ? raw[3] : raw[1]) + bit_cast<float>(load_constant(constants + 1));
    const float softplus = step > 20 ? step : logarithm_1p(exponential(step));
    return {exponential(-bit_cast<float>(load_constant(constants)) * softplus),
            times_sigmoid(1, head % 2 ? raw[2] : raw[0])};
  }
};

// A few values' rows of a head's matrix. They evolve apart from the others, and a squad shares out their keys.
template <int kValues, class Squad>
class MatrixRows {
 public:
  static constexpr int kSlots = kDeltaQuads / Squad::kSize;
  struct Vector {
    Quad at[kSlots];
  };

  MK_INLINE MatrixRows(const Shape& shape, const Squad& squad, int first_value)
      : squad_(squad), quads_(shape.key_width() / 4), first_(first_value), key_dim_(shape.delta_key_dim) {}

  // The member's share of a key or a query, from load(quad).
  template <class Load>
  MK_INLINE void share(Vector& to, Load load) const {
    each_slot([&](int slot) { to.at[slot] = quad(slot) < quads_ ? load(quad(slot)) : Quad{}; });
  }

  MK_INLINE void load(const Quad* matrix) {
    MK_UNROLL
    for (int i = 0; i < kValues; ++i)
      share(rows_[i], [&](int quad) { return written_quad(matrix + (first_ + i) * quads_ + quad); });
  }

  MK_INLINE void store(Quad* matrix) const {
    MK_UNROLL
    for (int i = 0; i < kValues; ++i) {
      each_slot([&](int slot) {
        if (squad_.live && quad(slot) < quads_)
          store4(matrix + (first_ + i) * quads_ + quad(slot), bit_cast<Words>(rows_[i].at[slot]));
      });
    }
  }

  MK_INLINE void apply(const Vector& key, const float* deltas, float decay) {
    each_slot([&](int slot) {
      MK_UNROLL
      for (int i = 0; i < kValues; ++i)
        rows_[i].at[slot] = madd(key.at[slot], all(deltas[i]), rows_[i].at[slot] * decay);
    });
  }

  // One position. `values` become the outputs, and `deltas` get what apply() needs to repeat it.
  // The query is asked for once the key's registers are free.
  template <class Query>
  MK_INLINE void advance(const Vector& key, Query get_query, Rates rates, float* values, float* deltas) {
    const float key_scale = inverse_length(key);
    times(key, deltas);
    MK_UNROLL
    for (int i = 0; i < kValues; ++i)
      deltas[i] = madd(deltas[i], -rates.decay * key_scale, values[i]) * (rates.strength * key_scale);
    apply(key, deltas, rates.decay);
    const Vector& query = get_query();
    const float query_scale = inverse_length(query) * inverse_root(key_dim_);
    times(query, values);
    MK_UNROLL
    for (int i = 0; i < kValues; ++i) values[i] *= query_scale;
  }

 private:
  MK_INLINE int quad(int slot) const { return slot * Squad::kSize + squad_.member; }

  template <class Body>
  MK_INLINE void each_slot(Body body) const {
    MK_UNROLL
    for (int slot = 0; slot < kSlots; ++slot)
      if (slot * Squad::kSize < quads_) body(slot);
  }

  MK_INLINE float inverse_length(const Vector& x) const {
    Quad squares{};
    each_slot([&](int slot) { squares = madd(x.at[slot], x.at[slot], squares); });
    return inverse_root(squad_.sum(total(squares)) + 1e-6f);
  }

  MK_INLINE void times(const Vector& x, float* products) const {
    Quad sums[kValues] = {};
    each_slot([&](int slot) {
      MK_UNROLL
      for (int i = 0; i < kValues; ++i) sums[i] = madd(rows_[i].at[slot], x.at[slot], sums[i]);
    });
    MK_UNROLL
    for (int i = 0; i < kValues; ++i) products[i] = squad_.sum(total(sums[i]));
  }

  Squad squad_;
  int quads_;
  int first_;
  float key_dim_;
  Vector rows_[kValues];
};

// Normalises a head's outputs and gates them. `output`, `gate` and `emit` take the number of a quad.
template <class Squad, class Output, class Gate, class Emit>
MK_INLINE void gate_head(const Shape& shape, const Weights& weights, int recurrent_layer, const Squad& squad,
                         Output output, Gate gate, Emit emit) {
  const int quads = shape.value_width() / 4;
  Quad squares{};
  for (int i = squad.member; i < quads; i += Squad::kSize) squares = madd(output(i), output(i), squares);
  const float scale = inverse_root(madd(squad.sum(total(squares)), 1.f / shape.delta_value_dim, shape.norm_epsilon));
  for (int i = squad.member; i < quads && squad.live; i += Squad::kSize)
    emit(i, output(i) * scale * load_quad(weights.delta_gains + 4 * (recurrent_layer * quads + i)) * silu(gate(i)));
}

}  // namespace mk
