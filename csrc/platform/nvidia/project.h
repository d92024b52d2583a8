// The matrix product on NVIDIA, the same for every projection.
//
// Warp w multiplies units w, w + 8, ... of each tile. It polls only those columns, straight into B operands: lanes 4r
// to 4r + 3 hold row r. The eight warps' sums then meet in shared memory.
#pragma once

#include "platform/nvidia/worker.h"

namespace mk {

template <Format kFormat>
MK_INLINE void multiply_step(Quad& sum, Words a, u32 b0, u32 b1) {
  if constexpr (kFormat != Format::kFloat16) {
    mma(sum, a, b0, b1);
  } else {
    // A float16 is exactly the sum of two bf16 values: its leading eight bits and its last three.
    Words leading, rest;
    MK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float low = low_float16(a[i]), high = high_float16(a[i]);
      leading[i] = permute_bytes(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
      rest[i] =
          permute_bytes(bit_cast<u32>(low - low_bf16(leading[i])), bit_cast<u32>(high - high_bf16(leading[i])), 0x7632);
    }
    mma(sum, leading, b0, b1);
    mma(sum, rest, b0, b1);
  }
}

// `x` is the unit's two vectors of inputs. A group's sum is scaled in float32.
template <Format kFormat>
MK_INLINE void multiply_unit(Quad (&sums)[2], const Unit<kFormat>& unit, const Words* x) {
  constexpr int kGroups = Unit<kFormat>::kGroups;
  Quad group{};
  MK_UNROLL
  for (int step = 0; step < 4; ++step) {
    multiply_step<kFormat>(kGroups ? group : sums[step % 2], unit.operand(step), x[step / 2][step % 2 * 2],
                           x[step / 2][step % 2 * 2 + 1]);
    if (kGroups == 0 || (step + 1) * kGroups % 4) continue;
    const float first = unit.scale(step, 0), second = unit.scale(step, 1);
    sums[0] = madd(group, Quad{{first, first, second, second}}, sums[0]), group = {};
  }
}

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

// A warp's columns of a stage's input, in registers. Above 4,096 columns they are fetched a chunk at a time.
template <Role kRole, Stage kStage>
class Operands {
 public:
  static constexpr int kColumns = model_shape(kRole).columns(kStage);
  static constexpr int kUnits = model_shape(kRole).units(kStage);
  static constexpr int kChunks = ceil_div(kColumns, 4096);

  // `box` is the mailbox of this lane's row. A lane whose row is not `live` holds zeros.
  MK_INLINE Operands(Worker& worker, const u32* box, bool live) : worker_(worker), box_(box), live_(live) {}

  // The first chunk of the residual stream brings its sums of squares along.
  template <bool kWithSquares>
  MK_INLINE void gather(int chunk) {
    constexpr int kVectors = kOperandVectors + (kWithSquares ? kSquareVectors : 0);
    const int first_column = (chunk * kChunkUnits + worker_.warp()) * kUnitColumns + worker_.lane() % 4 * 8;
    const int first_square = (worker_.warp() * 4 + worker_.lane() % 4) * 4;
    const u32* columns = opaque(box_ + u32(first_column) / 2);
    const u32* squares = opaque(box_ + Mailboxes::squares_at(model_shape(kRole)) + first_square);
    const auto column = [](int i) { return i / 2 * kWarps * kUnitColumns + i % 2 * 32; };
    const auto square = [](int i) { return (i - kOperandVectors) * kWarps * 16; };
    const auto address = [&](int i) { return i < kOperandVectors ? columns + column(i) / 2 : squares + square(i); };

    Words got[kVectors];
    MK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const bool exists = i >= kOperandVectors ? first_square + square(i) < kSquareWords
                                               : kWhole || first_column + column(i) < kColumns;
      got[i] = live_ && exists ? peek4(address(i)) : Words{};
    }
    worker_.watchdog.receive(got, address);
    sync_warp();
    MK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (i < kOperandVectors)
        vectors_[i] = got[i];
      else
        squares_ += total(bit_cast<Quad>(got[i]));
    }
  }

  // This warp's share of the sum of squares of the lane's row.
  MK_INLINE float squares() const { return lane_sum<4>(squares_); }

  template <Format kFormat>
  MK_INLINE void multiply(Quad (&sums)[2], int chunk) const {
    constexpr int kWarpUnits = warp_units(kFormat), kSlotUnits = slot_units(kFormat),
                  kChunkSlots = ceil_div(kChunkUnits, kSlotUnits);
    MK_UNROLL
    for (int slot = 0; slot < kChunkSlots; ++slot) {
      const int units_left = kUnits - chunk * kChunkUnits - slot * kSlotUnits;
      if (kUnits % kChunkUnits != 0 && units_left <= 0) break;
      const u8* from = worker_.ring.acquire(worker_.watchdog, worker_.lane()) + worker_.warp() * unit_bytes(kFormat);
      // A unit past the last has zeros on both sides, which is cheaper than a branch.
      Unit<kFormat> units[kWarpUnits];
      MK_UNROLL
      for (int u = 0; u < kWarpUnits; ++u) {
        if ((slot * kWarpUnits + u) * 2 >= kOperandVectors) break;
        if (kUnits % kSlotUnits == 0 || u * kWarps + worker_.warp() < units_left)
          units[u].load(
              from + u * kWarps * unit_bytes(kFormat), worker_.lane(), [](const Words* at) { return load_copied(at); },
              [](const u32* at) { return load_copied_words<Unit<kFormat>::kNoteWords>(at); });
      }
      MK_UNROLL
      for (int u = 0; u < kWarpUnits; ++u)
        if (const int vector = (slot * kWarpUnits + u) * 2; vector < kOperandVectors)
          multiply_unit(sums, units[u], vectors_ + vector);
    }
  }

 private:
  // Every format's slots must start where a chunk does.
  static constexpr int kChunkUnits =
      kChunks == 1 ? kUnits
                   : round_up(ceil_div(kUnits, kChunks), over_formats<true>(model_shape(kRole).formats, slot_units));
  static constexpr int kOperandVectors = 2 * ceil_div(kChunkUnits, kWarps);
  static constexpr int kSquareWords = reads_stream(kStage) ? kColumns / kTileOutputs : 0;
  static constexpr int kSquareVectors = ceil_div(kSquareWords, kWarps * 4 * 4);
  static constexpr bool kWhole = kColumns == kChunks * kOperandVectors / 2 * kWarps * kUnitColumns;

  Worker& worker_;
  const u32* box_;
  bool live_;
  Words vectors_[kOperandVectors];
  float squares_ = 0;
};

template <Stage kStage, Role kRole, class Sink>
MK_INLINE void project(Worker& worker, const Pass<Model<kRole>>& pass, int layer, const Sink& sink) {
  constexpr int kChunks = Operands<kRole, kStage>::kChunks;
  const Span span = pass.span(kStage);
  if (span.count == 0) return;
  worker.enter(pass.place(layer, kStage));
  const Matrix& matrix = matrix_at(kRole, pass.shape().place(layer, kStage));
  const int lane_row = worker.lane() / 4, first_sum_row = worker.lane() % 4 * 2;
  // The packer puts the down projection's inputs in its order instead.
  const bool shuffled = pass.shape().shuffled && kStage != kDown && matrix.shuffled;
  constexpr int kRowWords = Mailboxes::widest_input(model_shape(kRole));
  u32* const reordered = pass.instance.reordered + worker.index * kMaxRows * kRowWords;
  Operands<kRole, kStage> x(worker,
                            shuffled ? reordered + lane_row * kRowWords : pass.boxes.input(lane_row, layer, kStage),
                            lane_row < pass.rows);

  // A batch's scales are loaded ahead of the wait for its input, unless that input needs the registers. A matrix so
  // wide is bound by its bytes and not by the wait.
  constexpr bool kLoadsEarly = Operands<kRole, kStage>::kColumns <= 3072;
  Batch batch(span, 0, pass.rows, worker.thread());
  Finish finish;
  decltype(sink.prepare(0)) prepared{};
  const auto load_finish = [&] {
    finish = {}, prepared = {};
    if (batch.live) finish.load(pass.shape(), matrix, batch.output), prepared = sink.prepare(batch.output);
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
    if (reads_stream(kStage) && first_sum_row == 0) worker.outbox().scalars[worker.warp()][lane_row] = squares;
    float* out = worker.outbox().sums[worker.warp()][0].at + first_sum_row * batch.row_outputs + lane_row;
    MK_KEEP_LOOP
    for (int tile = 0; tile < batch.tiles; ++tile, out += kTileOutputs) {
      Quad sums[2] = {};
      MK_KEEP_LOOP
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (kChunks > 1 && done + tile + chunk > 0) x.template gather<false>(chunk);
        with_format<kRole>(matrix.format, [&]<Format kFormat>() { x.template multiply<kFormat>(sums, chunk); });
      }
      const Quad sum = sums[0] + sums[1];
      if (first_sum_row < pass.rows) out[0] = sum[0], out[8] = sum[2];
      if (first_sum_row + 1 < pass.rows) out[batch.row_outputs] = sum[1], out[batch.row_outputs + 8] = sum[3];
    }
    worker.ring.release(worker.lane());
    if (!kLoadsEarly) load_finish();
    const Quad* outliers = worker.outliers.await(worker.watchdog, worker.warp());

    const Handover& warps = worker.hand_over();
    batch.deliver(sink, prepared, [&] {
      const auto over_warps = [](auto at) {
        return ((at(0) + at(1)) + (at(2) + at(3))) + ((at(4) + at(5)) + (at(6) + at(7)));
      };
      static_assert(kWarps == 8, "over_warps() names each warp");
      const Quad sum = over_warps([&](int w) { return warps.sums[w][worker.thread()]; });
      const float all_squares = over_warps([&](int w) { return warps.scalars[w][batch.row]; });
      return finish.apply(pass.shape(), kStage, sum, kHasOutliers ? outliers[worker.thread()] : Quad{}, all_squares);
    });
    done += batch.tiles;
    if (done == span.count) return;
    batch = Batch(span, done, pass.rows, worker.thread());
    open_batch();
  }
}

}  // namespace mk
