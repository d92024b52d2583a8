// The matrix product on a GPU, the same for every projection. The eight slices' sums meet in shared memory.
#pragma once

#include "platform/gpu/operands.h"

namespace mk {

// Copies a stage's input into the block's own memory, in the order of a shuffled matrix's columns.
MK_INLINE void reorder_input(Worker& worker, const auto& pass, int layer, Stage stage, const u16* sources, u32* to) {
  const u32 vectors = pass.shape().columns(stage) / 8, row_words = Mailboxes::widest_input(pass.shape());
  const u32 squares = reads_stream(stage) ? pass.shape().stream_width() / kTileOutputs / 4 : 0;
  worker.each(pass.rows * (vectors + squares), [&](u32 item) {
    const u32 row = item / (vectors + squares), vector = item % (vectors + squares);
    const u32* box = pass.boxes.input(row, layer, stage);
    // The sums of squares that follow the columns stay where they are.
    const u32 first = 0x10001 * 8 * vector + 0x10000;
    const Words pairs = vector < vectors ? load_constant4(sources + 8 * vector)
                                         : Words{{first, first + 0x20002, first + 0x40004, first + 0x60006}};
    Words low = empty_words(), high = empty_words();
    worker.watchdog.wait([&] {
      MK_UNROLL
      for (int i = 0; i < 4; ++i)
        low[i] = peek(box + (pairs[i] & 0xffff) / 2), high[i] = peek(box + (pairs[i] >> 16) / 2);
      return greater(largest(low), largest(high)) != kEmpty;
    });
    MK_UNROLL
    for (int i = 0; i < 4; ++i)
      low[i] = permute_bytes(low[i], high[i], 0x5410 + pairs[i] % 2 * 0x22 + (pairs[i] >> 16) % 2 * 0x2200);
    post4(to + row * row_words + 4 * vector, low);
  });
  worker.synchronize();
}

// Leaves a slice's sums for one of a batch's tiles in the outbox.
MK_INLINE void hand_in(Worker& worker, const Batch& batch, int rows, int tile, Quad sum) {
  const int lane = worker.lane();
  float* out = reinterpret_cast<float*>(worker.outbox().sums[worker.slice()]) + sum_row(lane, 0) * batch.row_outputs +
               sum_output(lane, 0) + tile * kTileOutputs;
  MK_UNROLL
  for (int i = 0; i < 4; ++i)
    if (sum_row(lane, i) < rows) out[sum_row(0, i) * batch.row_outputs + sum_output(0, i)] = sum[i];
}

MK_INLINE void hand_in_squares(Worker& worker, float squares) {
  if (quarter_of(worker.lane()) == 0) worker.outbox().scalars[worker.slice()][row_of(worker.lane())] = squares;
}

template <Stage kStage>
MK_INLINE void finish_batch(Worker& worker, const auto& pass, const Batch& batch, const Finish& finish,
                            const Quad* outliers, const auto& sink, const auto& prepared) {
  const Handover& slices = worker.hand_over();
  batch.deliver(sink, prepared, [&] {
    const auto over_slices = [](auto at) {
      return ((at(0) + at(1)) + (at(2) + at(3))) + ((at(4) + at(5)) + (at(6) + at(7)));
    };
    static_assert(kSlices == 8, "over_slices() names each slice");
    const Quad sum = over_slices([&](int w) { return slices.sums[w][worker.thread()]; });
    const float squares = over_slices([&](int w) { return slices.scalars[w][batch.row]; });
    return finish.apply(pass.shape(), sum, kHasOutliers ? outliers[worker.thread()] : Quad{},
                        Finish::norm(pass.shape(), kStage, squares));
  });
}

template <Stage kStage, Role kRole, class Sink>
MK_INLINE void project(Worker& worker, const Pass<Model<kRole>>& pass, int layer, const Sink& sink) {
  Span span = pass.span(kStage);
  if (span.count == 0) return;
  worker.enter(pass.place(layer, kStage));
  const Matrix& matrix = matrix_at(kRole, pass.shape().place(layer, kStage));
  const int lane_row = row_of(worker.lane());
  // The packer puts the down projection's inputs in its order instead.
  const bool shuffled = pass.shape().shuffled && kStage != kDown && !is_stacked(kStage) && matrix.shuffled;
  constexpr int kRowWords = Mailboxes::widest_input(model_shape(kRole));
  u32* const reordered = pass.instance.reordered + worker.index * kMaxRows * kRowWords;
  Operands<kRole, kStage> x(worker,
                            shuffled ? reordered + lane_row * kRowWords : pass.boxes.input(lane_row, layer, kStage),
                            lane_row < pass.rows);

  int segment = 0;
  const auto next_segment = [&] {
    if constexpr (kStage != kExpertGateUp) return false;
    const GateUpShare share = gate_up_share(kRole, worker.route().count);
    if (segment == share.segments()) return false;
    span = share.segment(worker.route(), segment++);
    return true;
  };
  next_segment();

  // A batch's scales are loaded ahead of the wait for its input, unless that input needs the registers. A matrix so
  // wide is bound by its bytes and not by the wait.
  constexpr bool kLoadsEarly = Operands<kRole, kStage>::kColumns <= 3072;
  Batch batch(span, 0, pass.rows, worker.thread());
  Finish finish;
  decltype(sink.prepare(0, 0)) prepared{};
  const auto load_finish = [&] {
    finish = {}, prepared = {};
    if (batch.live)
      finish.load(pass.shape(), matrix, kStage, batch.output), prepared = sink.prepare(batch.row, batch.output);
  };
  const auto open_batch = [&] {
    worker.outliers.request(worker.thread());
    if (kLoadsEarly) load_finish();
  };
  open_batch();
  if (shuffled) reorder_input(worker, pass, layer, kStage, matrix.sources(), reordered);
  x.template gather<true>(0);
  const float squares = reads_stream(kStage) ? x.squares() : 0;

  MK_KEEP_LOOP
  for (int done = 0;;) {
    if (reads_stream(kStage)) hand_in_squares(worker, squares);
    MK_KEEP_LOOP
    for (int tile = 0; tile < batch.tiles; ++tile)
      hand_in(worker, batch, pass.rows, tile, x.product(matrix.format, done + tile > 0 || segment > 1));
    worker.ring.release(worker.lane());
    if (!kLoadsEarly) load_finish();
    finish_batch<kStage>(worker, pass, batch, finish, worker.await_outliers(), sink, prepared);
    done += batch.tiles;
    if (done == span.count) {
      if (!next_segment()) return;
      done = 0;
    }
    batch = Batch(span, done, pass.rows, worker.thread());
    open_batch();
  }
}

// Any one tile of the LM head for one row, with the bits that project() would give. To the sink, it is row 0.
template <Role kRole, class Sink>
MK_INLINE void project_head_tile(Worker& worker, const Pass<Model<kRole>>& pass, int row, int tile, const Sink& sink) {
  constexpr u32 kUnquantised = model_shape(kRole).formats & (1u << int(Format::kFp8)) - 1;
  worker.forget_addresses();
  const Matrix& matrix = matrix_at(kRole, pass.shape().place(0, kHead));
  const int bytes = pass.shape().units(kHead) * unit_bytes(matrix.format), lane_row = row_of(worker.lane());
  const FromMemory source{matrix.tiles + u64(tile) * bytes};
  const u32* box = pass.boxes.input(row, 0, kHead);
  worker.prefetch(source.tile, bytes);
  if (kHasOutliers && worker.warp() == kWarps - 1)
    OutlierWarp(worker.launch, worker.lane()).multiply_alone(matrix, tile, {box, 0, 1});

  constexpr int kMostColumns = 2048;  // the sampler needs the other registers
  Operands<kRole, kHead, 1, kMostColumns> x(worker, box, lane_row == 0);
  x.template gather<true>(0);
  hand_in_squares(worker, x.squares());
  const Batch batch({tile, 1}, 0, 1, worker.thread());
  hand_in(worker, batch, 1, 0, x.template product<kUnquantised>(matrix.format, false, 0, source));
  Finish finish;
  if (batch.live) finish.load(pass.shape(), matrix, kHead, batch.output);
  finish_batch<kHead>(worker, pass, batch, finish, OutlierWarp::sums_alone(), sink, 0);
  worker.synchronize();  // before the outputs are read, or the outliers' sums are cleared again
}

}  // namespace mk
