// The matrix product on the CPU. It costs in step with its rows, so an expert gets only those that picked it.
#pragma once

#include "platform/cpu/worker.h"

namespace mk {
inline namespace MK_TARGET {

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

// Some tiles of one matrix, or of one expert, times the rows that need them.
class TileRun {
 public:
  int count = 0;
  int rows[kMaxRows];

  // Receives the input. `expert` is -1 if the matrix is not stacked. The rows before `first_row` are left out.
  __attribute__((noinline)) TileRun(Worker& worker, const Pass<Model>& pass, int layer, Stage stage, int first_tile,
                                    int expert, int first_row = 0)
      : worker_(worker),
        shape_(pass.shape()),
        matrix_(pass.weights().matrices[shape_.place(layer, stage)]),
        stage_(stage),
        units_(shape_.units(stage)),
        inputs_(worker.inputs()) {
    for (int ahead = 0; ahead < kPrefetchBytes; ahead += kLineBytes) __builtin_prefetch(address(first_tile) + ahead);
    __builtin_prefetch(matrix_.scales() + first_tile * kTileOutputs);
    __builtin_prefetch(matrix_.first_outliers() + first_tile);
    const u32* boxes[kMaxRows];
    for (int row = first_row; row < pass.rows; ++row) {
      const int pick = expert < 0 ? 0 : worker.route().pick(shape_, row, expert);
      if (pick < 0) continue;
      boxes[count] = pass.boxes.input(row, layer, stage) + (stage == kExpertDown) * pick * shape_.columns(stage) / 2;
      rows[count++] = row;
    }
    worker.watchdog.stopwatch.during<kForActivations>([&] {
      for (int i = 0; i < count; ++i) norms_[i] = Finish::norm(shape_, stage, gather(worker, boxes[i], i));
    });
    multiply_ = tile_product(matrix_.format, count);
  }

  __attribute__((noinline)) void multiply(int tile) {
    __builtin_prefetch(matrix_.scales() + (tile + 1) * kTileOutputs);
    __builtin_prefetch(matrix_.first_outliers() + tile + kTileOutputs);
    __builtin_prefetch(matrix_.outliers() + matrix_.first_outliers()[tile] + kLineBytes / sizeof(Outlier));
    worker_.watchdog.stopwatch.on() ? multiply_timed(tile) : multiply_(address(tile), units_, inputs_, sums_);
    for (int i = 0; i < count * kTileOutputs; ++i) outliers_[i] = 0;
    for (u32 at = matrix_.first_outliers()[tile]; at < matrix_.first_outliers()[tile + 1]; ++at) {
      const Outlier outlier = matrix_.outliers()[at];
      for (int i = 0; i < count; ++i) {
        float& sum = outliers_[i * kTileOutputs + outlier.output % kTileOutputs];
        sum = madd(low_bf16(outlier.value), inputs_.floats[Inputs::index(count, i, outlier.column)], sum);
      }
    }
  }

  // Four outputs of the tile that was multiplied last, for rows[i].
  MK_INLINE Quad result(int i, int output) const {
    Finish finish;
    finish.load(shape_, matrix_, stage_, output);
    const int at = i * kTileOutputs + output % kTileOutputs;
    return finish.apply(shape_, load_as<Quad>(sums_ + at), load_as<Quad>(outliers_ + at), norms_[i]);
  }

 private:
  MK_INLINE const u8* address(int tile) const {
    return matrix_.tiles + u64(tile) * units_ * unit_bytes(matrix_.format);
  }

  // A core waits for weights inside its loads. So the wait is what a tile takes beyond one that is in the cache.
  __attribute__((cold)) void multiply_timed(int tile) {
    const auto timed = [&] {
      const u64 start = nanoseconds();
      multiply_(address(tile), units_, inputs_, sums_);
      return u32(nanoseconds() - start);
    };
    const u32 taken = timed();
    CachedCost& cached = worker_.cached_cost(stage_);
    if (cached.product != multiply_ || cached.units != units_)
      cached = {multiply_, units_, lesser(timed(), lesser(timed(), timed()))};
    worker_.watchdog.stopwatch.add_wait_for_weights(taken - lesser(taken, cached.nanoseconds));
  }

  // Returns the row's sum of squares, if it is the residual stream.
  MK_INLINE float gather(Worker& worker, const u32* box, int index) const {
    const int columns = shape_.columns(stage_);
    const auto picked = [&](int column) {
      const int source = matrix_.sources()[column];
      return receive_word(worker, box + source / 2) >> source % 2 * 16 & 0xffff;
    };
    for (int first = 0; first < columns; first += kUnitColumns) {
      const Inputs x = inputs_.from(Inputs::index(count, index, first));
      const int pairs = lesser(kUnitColumns, columns - first) / 2;
      if (matrix_.shuffled)
        for (int i = 0; i < pairs; ++i) x.pairs[i] = picked(first + 2 * i) | picked(first + 2 * i + 1) << 16;
      else
        for (int i = 0; i < pairs; ++i) x.pairs[i] = receive_word(worker, box + first / 2 + i);
      for (int i = pairs; i < kUnitColumns / 2; ++i) x.pairs[i] = 0;
      widen_inputs(matrix_.format, x);
    }
    float squares = 0;
    if (reads_stream(stage_))
      for (int tile = 0; tile < columns / kTileOutputs; ++tile)
        squares += bit_cast<float>(receive_word(worker, box + Mailboxes::squares_at(shape_) + tile));
    return squares;
  }

  Worker& worker_;
  const Shape& shape_;
  const Matrix& matrix_;
  Stage stage_;
  int units_;
  Inputs inputs_;
  TileProduct multiply_;
  float norms_[kMaxRows];
  float sums_[kMaxRows * kTileOutputs];
  float outliers_[kMaxRows * kTileOutputs];
};

template <Stage kStage, class Sink>
MK_LARGE void project(Worker& worker, const Pass<Model>& pass, int layer, const Sink& sink) {
  const auto run_span = [&](Span span, int expert) {
    TileRun run(worker, pass, layer, kStage, span.first, expert);
    for (int tile = span.first; tile < span.first + span.count; ++tile) {
      run.multiply(tile);
      for (int i = 0; i < run.count; ++i)
        deliver(sink, run.rows[i], tile, [&](int output) { return run.result(i, output); });
    }
  };
  if (pass.span(kStage).count == 0) return;
  worker.enter(pass.place(layer, kStage));
  if constexpr (kStage == kExpertGateUp) {
    const GateUpShare share(pass.shape(), pass.span(kStage), worker.route().count);
    for (int index = 0; index < share.segments(); ++index) {
      const Span span = share.segment(worker.route(), index);
      run_span(span, span.first / pass.shape().tiles(kStage));
    }
  } else {
    run_span(pass.span(kStage), -1);
  }
}

// Any one tile of the LM head for one row, with the bits that project() would give. To the sink, it is row 0.
template <class Sink>
MK_LARGE void project_head_tile(Worker& worker, Pass<Model> pass, int row, int tile, const Sink& sink) {
  pass.rows = row + 1;
  TileRun run(worker, pass, 0, kHead, tile, -1, row);
  run.multiply(tile);
  deliver(sink, 0, tile, [&](int output) { return run.result(0, output); });
}

// The sum of the experts' down projections.
template <class Sink>
MK_LARGE void project_picked(Worker& worker, const Pass<Model>& pass, int layer, const Sink& sink) {
  const Shape& shape = pass.shape();
  const Route& route = worker.route();
  const Span span = pass.span(kExpertDown);
  const int begin = span.first * kTileOutputs, end = begin + span.count * kTileOutputs;
  if (span.count == 0) return;
  worker.enter(pass.place(layer, kExpertDown));
  const Matrix& matrix = pass.weights().matrices[shape.place(layer, kExpertDown)];
  for (int row = 0; row < pass.rows; ++row) {
    for (int output = begin; output < end; output += 4) {
      Finish finish;
      finish.load_picked(shape, matrix, route, row, output);
      pass.addend(shape, row, output) = finish.bias;
    }
  }
  for (int index = 0; index < route.count; ++index) {
    const int stacked = route.experts[index] * shape.stream_width();
    TileRun run(worker, pass, layer, kExpertDown, (stacked + begin) / kTileOutputs, route.experts[index]);
    for (int output = begin; output < end; output += 4) {
      if (output % kTileOutputs == 0) run.multiply((stacked + output) / kTileOutputs);
      for (int i = 0; i < run.count; ++i) {
        Quad& sum = pass.addend(shape, run.rows[i], output);
        sum = sum + run.result(i, stacked + output);
      }
    }
  }
  worker.produce(span, pass.rows, sink, [&](int row, int output) { return pass.addend(shape, row, output); });
}

}  // namespace MK_TARGET
}  // namespace mk
