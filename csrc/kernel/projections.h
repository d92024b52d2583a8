// The stages that multiply by a matrix, and the embedding.
//
// The platform's project() hands a sink four consecutive outputs of one row at a time. It calls prepare(row, output)
// before it waits for the input, so that loads are off the critical path, and passes the result on to take().
// A sink with take_all() can also have several consecutive quads of one tile at once.
#pragma once

#include "kernel/embedding.h"
#include "kernel/ranks.h"

namespace mk {

struct Sink {
  static constexpr bool kSumsTiles = false;  // if true, take() returns a float, and take_tile() gets a tile's sum
  MK_INLINE int prepare(int, int) const { return 0; }
};

MK_INLINE void publish(u32* box, int output, Quad y) {
  post2(box + output / 2, to_bf16(y[0], y[1]), to_bf16(y[2], y[3]));
}

struct HeadsSink : Sink {
  const Mailboxes& boxes;
  int layer;

  MK_INLINE void take(int row, int output, Quad y, int) const {
    publish(boxes.input(row, layer, kAttention), output, y);
  }
};

// For outputs that are too touchy to round.
struct FloatSink : Sink {
  Worker& worker;
  const Mailboxes& boxes;
  int layer;
  Box box;

  MK_INLINE void take(int row, int output, Quad y, int) const {
    post4(boxes.box(row, layer, box) + output, postable(y));
    if (!is_finite(total(y))) worker.report(kNotFinite + worker.watchdog.place());
  }
};

// The packer orders the outputs gate, gate, up, up.
template <int N>
MK_INLINE void post_activations(const Shape& shape, u32* to, const Quad (&y)[N], float scale) {
  float gates[2 * N], values[2 * N];
  u32 words[N];
  MK_UNROLL
  for (int i = 0; i < 2 * N; ++i) gates[i] = y[i % N][i / N], values[i] = y[i % N][2 + i / N];
  activate(shape, gates, values);
  MK_SIMD
  for (int i = 0; i < N; ++i) words[i] = to_bf16(values[i] * scale, values[N + i] * scale);
  MK_UNROLL
  for (int i = 0; i < N; ++i) post(to + i, words[i]);
}

template <class Model>
struct GatedSink : Sink {
  const Pass<Model>& pass;
  int layer;

  MK_INLINE void take(int row, int output, Quad y, int) const { take_all(row, output, {y}, 0); }
  template <int N>
  MK_INLINE void take_all(int row, int output, const Quad (&y)[N], int) const {
    post_activations(pass.shape(), pass.boxes.input(row, layer, kDown) + output / 4, y, kInputScale);
  }
};

// Adds to the residual stream, which stays in float32 with its owner, and does the owner's half of the next RMSNorm.
// The reader has nothing left to do but scale its product by 1/rms.
template <class Model>
struct StreamSink {
  static constexpr bool kSumsTiles = true;
  Worker& worker;
  const Pass<Model>& pass;
  int layer;     // of the stage that reads this
  Stage reader;  // kQkv or kGateUp
  bool starts_stream = false;

  MK_INLINE Quad prepare(int, int output) const {
    const int norm = 2 * layer + (reader == kGateUp);
    return load_quad(pass.weights().gains + norm * pass.shape().stream_width() + output);
  }

  MK_INLINE float take(int row, int output, Quad y, Quad gain) const {
    Quad& residual = pass.residual(row, output);
    const Quad x = starts_stream ? y : residual + y * pass.shape().residual_scale;
    publish(pass.boxes.input(row, layer, reader), output, x * gain * kInputScale);
    residual = x;
    return total(x * x);
  }

  MK_INLINE void take_tile(int row, int tile, float squares) const {
    post(pass.boxes.input(row, layer, reader) + Mailboxes::squares_at(pass.shape()) + tile, postable(squares));
    if (!is_finite(squares)) worker.report(kNotFinite + worker.watchdog.place());
  }
};

struct LogitSink : Sink {
  Worker& worker;
  int first;
  bool exact = true;  // the screen's sums may overflow where the head's do not
  int first_row = 0;

  MK_INLINE void take(int row, int output, Quad logits, int) const {
    if (exact && !is_finite(total(logits))) worker.report(kNotFinite + worker.watchdog.place());
    if (float* to = worker.schedule().rows[first_row + row].logits)
      store4(to + first + output, bit_cast<Words>(logits));
  }
};

// Sets a product aside until every tile's sum of squares is known.
template <class Model>
struct AddendSink : Sink {
  static constexpr bool kSumsTiles = true;
  const Pass<Model>& pass;
  int layer;
  Box box;

  MK_INLINE float take(int row, int output, Quad y, int) const {
    pass.addend(pass.shape(), row, output) = y;
    return total(y * y);
  }
  MK_INLINE void take_tile(int row, int tile, float squares) const {
    post(pass.boxes.box(row, layer, box) + tile, postable(squares));
  }
};

MK_INLINE int token_of(Worker& worker, int row) {
  const Run& run = worker.schedule().run_of(row);
  return worker.schedule().seats[run.request].token(worker.launch.requests[run.request], run.position(row));
}

template <class Model>
MK_INLINE void embed(Worker& worker, const Pass<Model>& pass) {
  const StreamSink<Model> sink{worker, pass, 0, kQkv, true};
  worker.enter(pass.place(0, kFuse) - 1);
  worker.produce(pass.span(kOutput), pass.rows, sink, [&](int row, int output) {
    return embedded(pass.shape(), pass.weights(), token_of(worker, row), output);
  });
}

// A norm after the product costs one more exchange, among the stream's owners.
template <class Model, class Next>
MK_LARGE void add_normalised(Worker& worker, const Pass<Model>& pass, int layer, Box box, const Next& sink) {
  const Shape shape = pass.shape();
  float* scales = worker.row_scales();
  if (pass.span(kOutput).count == 0) return;
  worker.each_squad<32>(pass.rows, [&]<class Squad>(const Squad& squad, int row) {
    constexpr int kAtOnce = 4;
    Quad squares{};
    for (int first = 4 * squad.member; first < shape.tiles(kOutput); first += 4 * kAtOnce * Squad::kSize) {
      const auto tile = [&](int i) { return first + 4 * i * Squad::kSize; };
      Words got[kAtOnce];
      MK_UNROLL
      for (int i = 0; i < kAtOnce; ++i) got[i] = {{tile(i) < shape.tiles(kOutput) ? kEmpty : 0}};
      worker.watchdog.receive(got, [&](int i) { return pass.boxes.box(row, layer, box) + tile(i); });
      MK_UNROLL
      for (int i = 0; i < kAtOnce; ++i) squares = squares + bit_cast<Quad>(got[i]);
    }
    const float mean = madd(squad.sum(total(squares)), 1.f / shape.hidden, shape.norm_epsilon);
    if (!is_finite(mean)) worker.report(kNotFinite + worker.watchdog.place());
    if (squad.leads()) scales[row] = inverse_root(mean);
  });
  worker.synchronize();
  const float* gains = pass.weights().post_gains + (2 * layer + (box == kFfnSquares)) * shape.stream_width();
  worker.produce(pass.span(kOutput), pass.rows, sink, [&](int row, int output) {
    return pass.addend(shape, row, output) * scales[row] * load_quad(gains + output);
  });
}

// After the last layer, makes one stream of the lanes' for the head.
template <class Model>
MK_INLINE void merge_lanes(Worker& worker, const Pass<Model>& pass, const AllReduce<Model>& last) {
  const Shape shape = pass.shape();
  const Span tiles = pass.span(kOutput);
  const Shares<Model> lanes{worker, pass, shape.layers, kClosingShares, shape.stream_width()};
  const auto own = [&](int row, int output) { return pass.residual(row, output) + last.sum(row, output); };
  if (shape.lane_head == kAveragedLanes) {
    worker.produce(tiles, pass.rows, AddendSink<Model>{{}, pass, shape.layers - 1, kFfnSquares}, own);
    add_normalised(worker, pass, shape.layers - 1, kFfnSquares, PushSink<Model>{lanes});
  } else {
    worker.produce(tiles, pass.rows, PushSink<Model>{lanes}, own);
  }
  worker.produce(tiles, pass.rows, StreamSink<Model>{worker, pass, shape.layers, kQkv, true},
                 [&](int row, int output) { return lanes.sum(row, output); });
}

// The second half of an all-reduce.
template <class Model>
MK_LARGE void add_shares(const AllReduce<Model>& all, const StreamSink<Model>& sink) {
  Worker& worker = sink.worker;
  const Pass<Model>& pass = sink.pass;
  const auto sum = [&](int row, int output) { return all.sum(row, output); };
  if constexpr (Model::kWidest.lane_head != kOwnLane) {
    const bool merges = pass.shape().lane_head == kSummedLanes || pass.shape().lane_head == kAveragedLanes;
    if (merges && sink.layer == pass.shape().layers) return merge_lanes(worker, pass, all);
  }
  if constexpr (Model::kWidest.post_norms) {
    if (pass.shape().post_norms) {
      const Box box = all.shares.box == kFfnShares ? kFfnSquares : kMixerSquares;
      worker.produce(pass.span(kOutput), pass.rows, AddendSink<Model>{{}, pass, all.shares.layer, box}, sum);
      return add_normalised(worker, pass, all.shares.layer, box, sink);
    }
  }
  worker.produce(pass.span(kOutput), pass.rows, sink, sum);
}

// kOutput, kDeltaOut or kDown.
template <Stage kStage, class Model>
MK_INLINE void project_into_stream(Worker& worker, const Pass<Model>& pass, int layer) {
  const StreamSink<Model> sink{worker, pass, layer + (kStage == kDown), kStage == kDown ? kQkv : kGateUp};
  if constexpr (Model::kWidest.ranks > 1) {
    if (pass.shape().ranks > 1) {
      const AllReduce<Model> all(worker, pass, layer, kStage == kDown ? kFfnShares : kMixerShares);
      project<kStage>(worker, pass, layer, all.sink());
      return add_shares(all, sink);
    }
  }
  if constexpr (Model::kWidest.post_norms && kStage != kDeltaOut) {
    if (pass.shape().post_norms) {
      constexpr Box kBox = kStage == kDown ? kFfnSquares : kMixerSquares;
      project<kStage>(worker, pass, layer, AddendSink<Model>{{}, pass, layer, kBox});
      return add_normalised(worker, pass, layer, kBox, sink);
    }
  }
  project<kStage>(worker, pass, layer, sink);
}

// Only the worker that computes a logit reads it again.
template <class Model>
MK_INLINE void project_head(Worker& worker, const Pass<Model>& pass) {
  const LogitSink sink{{}, worker, pass.shape().first_logit(worker.launch.rank)};
  if constexpr (Model::kWidest.screened) {
    if (worker.schedule().head == kScreen) {
      project<kScreen>(worker, pass, 0, LogitSink{{}, worker, sink.first, false});
      return worker.synchronize();
    }
  }
  if constexpr (Model::kWidest.lane_head == kJoinedLanes) {
    if (pass.shape().lane_head == kJoinedLanes) {
      const Shares<Model> lanes{worker, pass, pass.shape().layers, kClosingShares, pass.shape().outputs(kHead)};
      project<kHead>(worker, pass, 0, PushSink<Model>{lanes, 1});
      if (worker.launch.rank == 0)
        worker.produce(pass.span(kHead), pass.rows, sink, [&](int row, int output) { return lanes.sum(row, output); });
      return worker.synchronize();
    }
  }
  project<kHead>(worker, pass, 0, sink);
  worker.synchronize();
}

}  // namespace mk
