// The stages that multiply by a matrix, and the embedding.
//
// The platform's project() hands a sink four consecutive outputs of one row at a time. It calls prepare(output) before
// it waits for the input, so that loads are off the critical path, and passes the result on to take().
#pragma once

#include "kernel/schedule.h"

namespace mk {

struct Sink {
  static constexpr bool kSumsTiles = false;  // if true, take() returns a float, and take_tile() gets a tile's sum
  MK_INLINE int prepare(int) const { return 0; }
};

MK_INLINE void publish(u32* box, int output, Quad y) {
  post2(box + output / 2, to_bf16(y[0], y[1]), to_bf16(y[2], y[3]));
}

struct QkvSink : Sink {
  const Mailboxes& boxes;
  int layer;

  MK_INLINE void take(int row, int output, Quad y, int) const {
    publish(boxes.input(row, layer, kAttention), output, y);
  }
};

// The packer orders the outputs gate, gate, up, up.
struct GatedSink : Sink {
  const Mailboxes& boxes;
  int layer;

  MK_INLINE void take(int row, int output, Quad y, int) const {
    const u32 pair = to_bf16(gated(y[0], y[2]) * kInputScale, gated(y[1], y[3]) * kInputScale);
    post(boxes.input(row, layer, kDown) + output / 4, pair);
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

  MK_INLINE Quad prepare(int output) const {
    const int norm = 2 * layer + (reader == kGateUp);
    return load_quad(pass.weights().gains + norm * pass.shape().stream_width() + output);
  }

  MK_INLINE float take(int row, int output, Quad y, Quad gain) const {
    Quad& residual = pass.residual(row, output);
    const Quad x = starts_stream ? y : residual + y;
    publish(pass.boxes.input(row, layer, reader), output, x * gain * kInputScale);
    residual = x;
    return total(x * x);
  }

  MK_INLINE void take_tile(int row, int tile, float squares) const {
    post(pass.boxes.input(row, layer, reader) + Mailboxes::squares_at(pass.shape()) + tile, postable(squares));
    if (!is_finite(squares)) worker.report(kNotFinite + worker.watchdog.place());
  }
};

struct HeadSink : Sink {
  Worker& worker;

  MK_INLINE void take(int row, int output, Quad logits, int) const {
    if (!is_finite(total(logits))) worker.report(kNotFinite + worker.watchdog.place());
    if (float* to = worker.schedule().rows[row].logits) store4(to + output, bit_cast<Words>(logits));
  }
};

template <class Model>
MK_INLINE void embed(Worker& worker, const Pass<Model>& pass) {
  const Shape shape = pass.shape();
  const StreamSink<Model> sink{worker, pass, 0, kQkv, true};
  worker.enter(pass.place(0, kQkv) - 1);
  worker.produce(pass.span(kOutput), pass.rows, sink, [&](int row, int output) {
    const Run& run = worker.schedule().run_of(row);
    const Seat& seat = worker.schedule().seats[run.request];
    // The two models may pad their vocabularies differently.
    const int token = lesser(seat.token(worker.launch.requests[run.request], run.position(row)), shape.vocabulary - 1);
    const u16* values = pass.weights().embedding + u64(token) * shape.stream_width() + output;
    const u32 a = load_constant(values), b = load_constant(values + 2);
    if (shape.float16_embedding) return Quad{{low_float16(a), high_float16(a), low_float16(b), high_float16(b)}};
    return Quad{{low_bf16(a), high_bf16(a), low_bf16(b), high_bf16(b)}};
  });
}

template <class Model>
MK_INLINE void project_qkv(Worker& worker, const Pass<Model>& pass, int layer) {
  project<kQkv>(worker, pass, layer, QkvSink{{}, pass.boxes, layer});
}

template <class Model>
MK_INLINE void project_output(Worker& worker, const Pass<Model>& pass, int layer) {
  project<kOutput>(worker, pass, layer, StreamSink<Model>{worker, pass, layer, kGateUp});
}

template <class Model>
MK_INLINE void feed_forward(Worker& worker, const Pass<Model>& pass, int layer) {
  project<kGateUp>(worker, pass, layer, GatedSink{{}, pass.boxes, layer});
  project<kDown>(worker, pass, layer, StreamSink<Model>{worker, pass, layer + 1, kQkv});
}

// Only the worker that computes a logit reads it again.
template <class Model>
MK_INLINE void project_head(Worker& worker, const Pass<Model>& pass) {
  project<kHead>(worker, pass, 0, HeadSink{{}, worker});
  worker.synchronize();
}

}  // namespace mk
