// A worker on the CPU: one thread, reading its tiles straight from memory.
#pragma once

#include "platform/cpu/pieces.h"

#include "kernel/worker_base.h"
#include "platform/cpu/scratch.h"
#include "platform/cpu/tile_product.h"

namespace mk {
inline namespace MK_TARGET {

constexpr bool kMayHaveDraft = true;

// A model, as one worker sees it.
struct Model : ModelBase {
  int worker;

  MK_INLINE const Shape& shape() const { return instance.shape; }
  MK_INLINE Span span(Stage stage) const { return instance.weights.plan[worker * (kHead + 1) + stage]; }
  MK_INLINE Quad& residual(int row, int output) const { return residual_in_memory(shape(), row, output); }
};

class Worker : public WorkerBase {
 public:
  MK_INLINE Worker(const Launch& launch, int index, float* scratch)
      : WorkerBase(launch, index),
        inputs_{scratch, reinterpret_cast<u32*>(scratch + cpu::input_count(launch)),
                scratch + cpu::input_count(launch) / 2 * 3} {}

  template <Role kRole>
  MK_INLINE Model model() const {
    return {{launch.instances[kRole], kRole}, index};
  }
  MK_INLINE Schedule& schedule() { return schedule_; }
  MK_INLINE Inputs inputs() { return inputs_; }

  MK_INLINE void announce(const Pass<Model>&, bool) {}
  MK_INLINE void enter(int place) { watchdog.enter(place); }
  MK_INLINE bool first_thread() const { return true; }
  MK_INLINE void synchronize() {}

  template <class Body>
  MK_INLINE void each(int count, Body body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  MK_INLINE void each_team(const Model& model, int count, Body body) {
    for (int i = 0; i < count; ++i) body(Team(model.shape()), i);
  }

  template <class T>
  MK_INLINE T reduce(const T& mine) {
    return mine;
  }

  template <class Sink, class Value>
  MK_INLINE void produce(Span tiles, int rows, const Sink& sink, Value value) {
    for (int tile = tiles.first; tile < tiles.first + tiles.count; ++tile) {
      for (int row = 0; row < rows; ++row) {
        float sum = 0;
        for (int output = tile * kTileOutputs; output < (tile + 1) * kTileOutputs; output += 4) {
          if constexpr (Sink::kSumsTiles)
            sum += sink.take(row, output, value(row, output), sink.prepare(output));
          else
            sink.take(row, output, value(row, output), sink.prepare(output));
        }
        if constexpr (Sink::kSumsTiles) sink.take_tile(row, tile, sum);
      }
    }
  }

 private:
  Inputs inputs_;
  Schedule schedule_;
};

MK_INLINE u32 receive_word(Worker& worker, const u32* from) {
  u32 word = peek(from);
  if (__builtin_expect(word == kEmpty, 0)) worker.watchdog.wait([&] { return (word = peek(from)) != kEmpty; });
  return word;
}

// Widens one unit of inputs, for a matrix in this format.
MK_INLINE void widen_inputs(Format format, Inputs x) {
  MK_SIMD
  for (int i = 0; i < kUnitColumns / 2; ++i)
    x.floats[2 * i] = low_bf16(x.pairs[i]), x.floats[2 * i + 1] = high_bf16(x.pairs[i]);
  if (!is_int4(format)) return;
  for (int half = 0; half < 2; ++half)
    x.totals[half] = fold<kHalfColumns>(x.floats + half * kHalfColumns, [](float a, float b) { return a + b; });
  for (int first = 0; first < kUnitColumns; first += 4) {
    MK_UNROLL
    for (int i = 0; i < 4; ++i) x.floats[first + i] *= int4_factor(i);
  }
}

// Copies one row of a stage's input into worker.inputs(). Returns its sum of squares, if it is the residual stream.
inline float gather(Worker& worker, const Pass<Model>& pass, int layer, Stage stage, const Matrix& matrix, int row) {
  const Shape& shape = pass.shape();
  const u32* box = pass.boxes.input(row, layer, stage);
  const int columns = shape.columns(stage);
  const auto picked = [&](int column) {
    const int source = matrix.sources()[column];
    return receive_word(worker, box + source / 2) >> source % 2 * 16 & 0xffff;
  };
  for (int first = 0; first < columns; first += kUnitColumns) {
    const Inputs x = worker.inputs().from(Inputs::index(pass.rows, row, first));
    const int count = lesser(kUnitColumns, columns - first) / 2;
    if (matrix.shuffled)
      for (int i = 0; i < count; ++i) x.pairs[i] = picked(first + 2 * i) | picked(first + 2 * i + 1) << 16;
    else
      for (int i = 0; i < count; ++i) x.pairs[i] = receive_word(worker, box + first / 2 + i);
    for (int i = count; i < kUnitColumns / 2; ++i) x.pairs[i] = 0;
    widen_inputs(matrix.format, x);
  }
  float squares = 0;
  if (reads_stream(stage))
    for (int tile = 0; tile < columns / kTileOutputs; ++tile)
      squares += bit_cast<float>(receive_word(worker, box + Mailboxes::squares_at(shape) + tile));
  return squares;
}

MK_INLINE void multiply_outliers(const Matrix& matrix, int tile, int rows, const float* x, float* sums) {
  for (int i = 0; i < rows * kTileOutputs; ++i) sums[i] = 0;
  for (u32 i = matrix.first_outliers()[tile]; i < matrix.first_outliers()[tile + 1]; ++i) {
    const Outlier outlier = matrix.outliers()[i];
    for (int row = 0; row < rows; ++row) {
      float& sum = sums[row * kTileOutputs + outlier.output % kTileOutputs];
      sum = madd(low_bf16(outlier.value), x[Inputs::index(rows, row, outlier.column)], sum);
    }
  }
}

template <Stage kStage, class Sink>
MK_INLINE void project(Worker& worker, const Pass<Model>& pass, int layer, const Sink& sink) {
  const Shape& shape = pass.shape();
  const Span span = pass.span(kStage);
  if (span.count == 0) return;
  worker.enter(pass.place(layer, kStage));
  const Matrix& matrix = pass.weights().matrices[shape.place(layer, kStage)];
  const int units = shape.units(kStage);
  const u64 tile_bytes = u64(units) * unit_bytes(matrix.format);
  for (int ahead = 0; ahead < kPrefetchBytes; ahead += kLineBytes)
    __builtin_prefetch(matrix.tiles + span.first * tile_bytes + ahead);

  float squares[kMaxRows];
  for (int row = 0; row < pass.rows; ++row) squares[row] = gather(worker, pass, layer, kStage, matrix, row);
  const TileProduct multiply = tile_product(matrix.format, pass.rows);
  for (int tile = span.first; tile < span.first + span.count; ++tile) {
    __builtin_prefetch(matrix.scales() + tile * kTileOutputs);
    __builtin_prefetch(matrix.outliers() + matrix.first_outliers()[tile]);
    float sums[kMaxRows * kTileOutputs], extra[kMaxRows * kTileOutputs];
    multiply(matrix.tiles + tile * tile_bytes, units, worker.inputs(), sums);
    multiply_outliers(matrix, tile, pass.rows, worker.inputs().floats, extra);
    worker.produce({tile, 1}, pass.rows, sink, [&](int row, int output) {
      Finish finish;
      finish.load(shape, matrix, output);
      const int at = row * kTileOutputs + output % kTileOutputs;
      return finish.apply(shape, kStage, load_as<Quad>(sums + at), load_as<Quad>(extra + at), squares[row]);
    });
  }
}

}  // namespace MK_TARGET
}  // namespace mk
