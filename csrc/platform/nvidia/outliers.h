// The weights that have no 12-bit code. A warp of its own multiplies them while the consumers multiply the codes, so
// they add nothing to the chain of exchanges. It knows the batches ahead, and loads each list before it is wanted.
#pragma once

#include "platform/nvidia/block.h"

namespace mk {

constexpr bool kHasOutliers = kFormats >> static_cast<int>(Format::kPacked) & 1;

// The consumers' side. Their last warp, which finishes no outputs, does the talking.
class OutlierReader {
 public:
  // Says that the next batch has begun: its mailboxes are those of this pass, and its buffer is free.
  MK_INLINE void request(int thread) const {
    if (kHasOutliers && thread == kThreads - 1) barrier_arrive(&shared().outliers_wanted);
  }

  // The sums are laid out as a batch's are, and can be read after the next barrier.
  MK_INLINE const Quad* await(Watchdog& watchdog, int warp) {
    if (!kHasOutliers) return nullptr;
    const u32 parity = parity_;
    if (warp == kWarps - 1) watchdog.wait([&] { return barrier_passed(&shared().outliers_ready, parity); });
    parity_ ^= 1;
    return shared().outlier_sums[parity];
  }

 private:
  u32 parity_ = 0;
};

class OutlierWarp {
 public:
  struct Inputs {
    const u32* box;  // of row 0
    int row_words;
    int rows;
  };

  MK_INLINE OutlierWarp(const Launch& launch, int lane) : watchdog_(launch), lane_(lane) {}

  // Returns false once the consumers have finished, or a wait was given up.
  MK_INLINE bool multiply_batch(const Matrix& matrix, int first_tile, int tiles, const Inputs& inputs) {
    const u32* firsts = matrix.first_outliers() + first_tile;
    const u32 begin = load_constant(firsts), end = load_constant(firsts + tiles);
    Outlier outlier = load(matrix, begin + lane_, end);
    if (any_lane(!await_consumers([&] { return barrier_passed(&shared().outliers_wanted, parity_); }))) return false;

    Quad* sums = shared().outlier_sums[parity_];
    for (int i = lane_; i < kBatchOutputs / 4; i += kLanes) sums[i] = Quad{};
    MK_KEEP_LOOP
    for (u32 at = begin + lane_; at - lane_ < end; at += kLanes) {
      const Outlier next = load(matrix, at + kLanes, end);
      float* sum = sums[0].at + (at < end ? outlier.output - first_tile * kTileOutputs : 0);
      add(outlier, inputs, at < end ? inputs.rows : 0, sum);
      outlier = next;
    }
    sync_warp();
    if (lane_ == 0) barrier_arrive(&shared().outliers_ready);
    parity_ ^= 1;
    return !any_lane(watchdog_.gave_up());
  }

 private:
  static MK_INLINE u32 warp_max(u32 value) {
    MK_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) value = greater(value, shuffle_xor(value, distance));
    return value;
  }

  static MK_INLINE Outlier load(const Matrix& matrix, u32 index, u32 end) {
    if (index >= end) return {};
    const u32* words = reinterpret_cast<const u32*>(matrix.outliers() + index);
    return bit_cast<Outlier>(load_constant(words) | u64(load_constant(words + 1)) << 32);
  }

  // One outlier a lane. Those of one output take turns, in the order of their columns.
  MK_INLINE void add(Outlier outlier, const Inputs& inputs, int rows, float* sum) {
    const int row_outputs = batch_tiles(inputs.rows) * kTileOutputs;
    const u32 last_rank = warp_max(outlier.rank);
    u32 pairs[kMaxRows];
    MK_UNROLL
    for (int row = 0; row < kMaxRows; ++row) pairs[row] = row < rows ? kEmpty : 0;
    watchdog_.wait([&] {
      u32 any = 0;
      MK_UNROLL
      for (int row = 0; row < kMaxRows; ++row) {
        any = greater(any, pairs[row]);
        if (pairs[row] == kEmpty) pairs[row] = peek(inputs.box + row * inputs.row_words + outlier.column / 2);
      }
      return any != kEmpty;
    });
    MK_KEEP_LOOP
    for (u32 rank = 0; rank <= last_rank; ++rank) {
      sync_warp();
      if (rank != outlier.rank) continue;
      MK_UNROLL
      for (int row = 0; row < kMaxRows; ++row) {
        if (row >= rows) break;
        const float x = outlier.column % 2 ? high_bf16(pairs[row]) : low_bf16(pairs[row]);
        sum[row * row_outputs] = madd(low_bf16(outlier.value), x, sum[row * row_outputs]);
      }
    }
  }

  Watchdog watchdog_;
  int lane_;
  u32 parity_ = 0;
};

MK_INLINE void multiply_outliers(const Launch& launch, int lane) {
  OutlierWarp warp(launch, lane);
  for (u32 number = 0;; ++number) {
    Notice pass(number);
    if (any_lane(!await_consumers([&] { return (pass = Notice(number)).posted(); }))) return;
    const Role role = pass.role();
    const Mailboxes boxes(model_shape(role), launch.instances[role].mailboxes, pass.set());
    for (int place = 0; place < head_place(role) + pass.with_head(); ++place) {
      const Stage stage = stage_at(role, place);
      const Span span = shared().spans[role][stage];
      const OutlierWarp::Inputs inputs{boxes.input(0, place / kLayerStages, stage), boxes.row_words(), pass.rows()};
      for (int done = 0; done < span.count; done += batch_tiles(inputs.rows)) {
        const int tiles = lesser(batch_tiles(inputs.rows), span.count - done);
        if (!warp.multiply_batch(matrix_at(role, place), span.first + done, tiles, inputs)) return;
      }
    }
  }
}

}  // namespace mk
