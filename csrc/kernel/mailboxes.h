// Where stages leave their outputs for each other. A word is kEmpty until its value arrives: data is its own flag.
#pragma once

#include "kernel/shape.h"

namespace mk {

// One of the two sets. A fast worker may write pass n+1 while a slow one still reads pass n.
class Mailboxes {
 public:
  MK_INLINE constexpr Mailboxes(const Shape& shape, u32* both_sets = nullptr, int pass = 0)
      : words_(both_sets), set_(pass & 1), layers_(shape.layers), sizes_{} {
    MK_UNROLL
    for (int stage = 0; stage < kLayerStages; ++stage)
      sizes_[stage] = round_up(input_words(shape, Stage(stage)), kLineWords);
  }

  MK_INLINE constexpr int set() const { return set_; }
  MK_INLINE constexpr int row_words() const { return start(layers_, kAttention); }
  MK_INLINE constexpr u64 total_words() const { return 2 * u64(kMaxRows) * row_words(); }
  MK_INLINE u32* row(int index) const { return words_ + u64(set_ * kMaxRows + index) * row_words(); }

  // What a stage reads, as bf16 pairs. The residual stream comes already multiplied by the norm's gain, and is
  // followed by each tile's sum of squares in float32. The head reads the kQkv mailbox of the layer after the last.
  MK_INLINE u32* input(int index, int layer, Stage stage) const {
    return row(index) + (stage == kHead ? start(layers_, kQkv) : start(layer, stage));
  }
  static MK_INLINE constexpr int squares_at(const Shape& shape) { return shape.stream_width() / 2; }

  // In words, of those that a shuffled matrix can read.
  static MK_INLINE constexpr int widest_input(const Shape& shape) {
    return greater(input_words(shape, kQkv), input_words(shape, kOutput));
  }

 private:
  static constexpr int kLineWords = 32;

  static MK_INLINE constexpr int input_words(const Shape& shape, Stage stage) {
    if (stage == kAttention) return shape.outputs(kQkv) / 2;
    return shape.columns(stage) / 2 + (reads_stream(stage) ? shape.stream_width() / kTileOutputs : 0);
  }

  MK_INLINE constexpr int start(int layer, Stage stage) const {
    int words = 0;
    MK_UNROLL
    for (int other = 0; other < kLayerStages; ++other) words += sizes_[other] * (layer + (other < stage));
    return words;
  }

  u32* words_;
  int set_;
  int layers_;
  int sizes_[kLayerStages];
};

// Where attention's accumulators meet, in float32: [layer][row][head][split][head_width sums, peak, mass, 2 spare].
// There is one set, since each entry has one reader, which empties it again.
MK_INLINE constexpr int partial_words(const Shape& shape) { return shape.head_width() + 4; }
MK_INLINE constexpr u64 partial_at(const Shape& shape, int layer, int row, int head) {
  return u64((layer * kMaxRows + row) * shape.heads + head) * (shape.splits * partial_words(shape));
}

constexpr int kBallotWords = 8;
constexpr int kBallotBoxes = 3;  // see vote()

}  // namespace mk
