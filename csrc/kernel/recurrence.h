// A Gated DeltaNet layer in a pass. The platform's Worker and project() must be declared first.
//
// A task is one head of one run. It applies the logged updates of the rows that were kept, and then takes the run's
// rows in order. Applying an update repeats the row's own arithmetic, so the bits do not depend on the passes' edges.
#pragma once

#include "kernel/delta_rule.h"
#include "kernel/kv_cache.h"
#include "kernel/projections.h"

namespace mk {

template <class Model>
class DeltaTask {
 public:
  MK_INLINE DeltaTask(Worker& worker, const Pass<Model>& pass, int layer, const Run& run, int head)
      : worker_(worker),
        pass_(pass),
        run_(run),
        staging_(worker.delta_staging()),
        layer_(layer),
        ordinal_(layer_ordinal(pass.shape(), pass.weights(), layer)),
        head_(head) {}

  MK_INLINE void run() {
    const Shape shape = pass_.shape();
    const int first = load_written(live().position(head_));
    worker_.prefetch(live().matrix(head_), shape.value_width() * shape.key_width() * sizeof(float));
    worker_.synchronize();
    worker_.each((run_.start - first) * Update::kQuads, [&](u32 i) {
      const u32 entry = i / Update::kQuads, quad = i % Update::kQuads;
      quads(staging_.logged + entry)[quad] = written_quad(quads(live().update(head_, first + entry)) + quad);
    });
    const u32 row_quads = (shape.key_width() + shape.value_width()) / 2 + 1;
    worker_.each(run_.rows * row_quads, [&](u32 item) { stage(item / row_quads, item % row_quads); });
    worker_.synchronize();

    worker_.template each_squad<kMatrixSquad>(
        shape.value_width() / kValues, [&](const auto& squad, int share) { advance(squad, share * kValues, first); });
    worker_.synchronize();
    worker_.template each_squad<32>(run_.rows, [&](const auto& squad, int row) { publish_row(squad, row); });
    if (worker_.first_thread()) store4(live().position(head_), {{u32(certain())}});
    worker_.synchronize();
  }

 private:
  static constexpr int kValues = Worker::kMatrixRows;

  static MK_INLINE Quad* quads(Update* update) { return reinterpret_cast<Quad*>(update); }
  MK_INLINE const States& states() const { return worker_.launch.requests[run_.request].states[pass_.role]; }
  MK_INLINE LayerState state_in(u8* memory) const { return LayerState(pass_.shape(), memory, opaque(ordinal_)); }

  MK_INLINE LayerState live() const { return state_in(states().live); }

  // No position before this one holds a guess.
  MK_INLINE int certain() const { return lesser(run_.start, worker_.schedule().seats[run_.request].length - 1); }

  // Calls body(state) for a snapshot that is to have everything before this row.
  template <class Body>
  MK_INLINE void each_snapshot(int row, Body body) const {
    MK_KEEP_LOOP
    for (const Snapshot& snapshot : states().snapshots)
      if (snapshot.state && snapshot.position == run_.start + row) body(state_in(snapshot.state));
  }

  // A row's quads are those of its query, key, value and gate, and then there is one for its rates.
  MK_INLINE void stage(int row, int quad) const {
    const Shape shape = pass_.shape();
    const DeltaHead head(shape, head_);
    const int keys = shape.key_width() / 4, values = shape.value_width() / 4;
    Update& fresh = staging_.fresh[row];
    const auto receive = [&](Box box, int output) {
      return bit_cast<Quad>(worker_.watchdog.receive(pass_.boxes.box(run_.first_row + row, layer_, box) + output));
    };
    if (quad < 2 * keys + values) {
      const int part = (quad >= keys) + (quad >= 2 * keys), own = quad - part * keys;
      const int channel = (part == 0 ? head.query : part == 1 ? head.key : head.value) + 4 * own;
      Quad* to = part == 0 ? staging_.queries[row] : part == 1 ? fresh.key : fresh.delta;
      to[own] = convolve(row, channel, part == 2 || head.owns_key);
    } else if (const int own = quad - 2 * keys - values; own < values) {
      staging_.gates[row][own] = receive(kHeads, head.gate + 4 * own);
    } else {
      const Rates rates = Rates::of(shape, pass_.weights(), ordinal_, head_, receive(kRates, head_ / 2 * 4));
      fresh.decay = {{rates.decay, rates.strength}};
    }
  }

  MK_INLINE Quad convolve(int row, int channel, bool records) const {
    const LayerState state = live();
    const Convolution convolution(pass_.shape(), pass_.weights(), ordinal_, channel);
    const int oldest = row + 1 - kTaps;
    Words inputs[kTaps];
    MK_UNROLL
    for (int tap = 0; tap < kTaps; ++tap)
      inputs[tap] =
          oldest + tap < 0 ? load_written4(state.input(run_.start + oldest + tap) + channel) : Words{{kEmpty}};
    worker_.watchdog.receive(
        inputs, [&](int tap) { return pass_.boxes.box(run_.first_row + oldest + tap, layer_, kHeads) + channel; });
    if (records && !worker_.watchdog.gave_up()) {
      store4(state.input(run_.start + row) + channel, inputs[kTaps - 1]);
      each_snapshot(row, [&](const LayerState& snapshot) {
        MK_UNROLL
        for (int tap = 0; tap < kTaps - 1; ++tap)
          store4(snapshot.input(run_.start + oldest + tap) + channel, inputs[tap]);
      });
    }
    return convolution.apply([&](int tap) { return bit_cast<Quad>(inputs[tap]); });
  }

  template <class Squad>
  MK_INLINE void advance(const Squad& squad, int value, int first) const {
    MatrixRows<kValues, Squad> matrix(pass_.shape(), squad, value);
    typename MatrixRows<kValues, Squad>::Vector key, query;
    matrix.load(live().matrix(head_));
    MK_KEEP_LOOP
    for (int position = first; position < run_.start; ++position) {
      Update& logged = staging_.logged[position - first];
      matrix.share(key, [&](int i) { return logged.key[i]; });
      matrix.apply(key, logged.deltas() + value, logged.decay[0]);
      if (position + 1 == certain()) matrix.store(live().matrix(head_));
    }
    MK_KEEP_LOOP
    for (int row = 0; row < run_.rows; ++row) {
      each_snapshot(row, [&](const LayerState& snapshot) {
        matrix.store(snapshot.matrix(head_));
        if (value == 0 && squad.leads()) store4(snapshot.position(head_), {{u32(run_.start + row)}});
      });
      Update& fresh = staging_.fresh[row];
      matrix.share(key, [&](int i) { return fresh.key[i]; });
      const auto get_query = [&]() -> auto& {
        return matrix.share(query, [&](int i) { return staging_.queries[row][i]; }), query;
      };
      float values[kValues], deltas[kValues];
      MK_UNROLL
      for (int i = 0; i < kValues; ++i) values[i] = fresh.deltas()[value + i];
      matrix.advance(key, get_query, {fresh.decay[0], fresh.decay[1]}, values, deltas);
      if (!squad.leads()) continue;
      float* logged = live().update(head_, run_.start + row)->deltas() + value;
      MK_UNROLL
      for (int i = 0; i < kValues; i += 2) {
        fresh.deltas()[value + i] = values[i], fresh.deltas()[value + i + 1] = values[i + 1];
        store2(logged + i, bit_cast<u32>(deltas[i]), bit_cast<u32>(deltas[i + 1]));
      }
    }
  }

  // Also completes the row's entry in the log.
  template <class Squad>
  MK_INLINE void publish_row(const Squad& squad, int row) const {
    const Shape shape = pass_.shape();
    const Update& fresh = staging_.fresh[row];
    u32* box = pass_.boxes.input(run_.first_row + row, layer_, kDeltaOut);
    gate_head(
        shape, pass_.weights(), ordinal_, squad, [&](int i) { return fresh.delta[i]; },
        [&](int i) { return staging_.gates[row][i]; },
        [&](int i, Quad y) { publish(box, head_ * shape.value_width() + 4 * i, y * kInputScale); });
    Update* entry = live().update(head_, run_.start + row);
    for (int i = squad.member; i < shape.key_width() / 4 && squad.live; i += Squad::kSize)
      store4(entry->key + i, bit_cast<Words>(fresh.key[i]));
    if (squad.leads()) store4(&entry->decay, bit_cast<Words>(fresh.decay));
  }

  Worker& worker_;
  const Pass<Model>& pass_;
  const Run& run_;
  DeltaStaging& staging_;
  int layer_;
  int ordinal_;
  int head_;
};

template <class Model>
MK_LARGE void mix_recurrently(Worker& worker, const Pass<Model>& pass, int layer) {
  const u32 heads = pass.shape().delta_heads, workers = worker.launch.workers;
  project<kDeltaIn>(worker, pass, layer, FloatSink{{}, worker, pass.boxes, layer, kHeads});
  project<kDeltaRates>(worker, pass, layer, FloatSink{{}, worker, pass.boxes, layer, kRates});
  worker.enter(pass.place(layer, kRecurrence));
  MK_KEEP_LOOP
  for (u32 item = workers - 1 - worker.index; item < worker.schedule().run_count * heads; item += workers)
    DeltaTask<Model>(worker, pass, opaque(layer), worker.schedule().runs[item / heads], item % heads).run();
  project_into_stream<kDeltaOut>(worker, pass, layer);
}

}  // namespace mk
