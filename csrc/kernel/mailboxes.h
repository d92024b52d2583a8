// Where stages leave their outputs for each other. A word is kEmpty until its value arrives: data is its own flag.
#pragma once

#include "kernel/shape.h"

namespace mk {

// What a layer's stages exchange: bf16 pairs, unless it says otherwise.
enum Box : int {
  kMixerStream,    // the residual stream times the norm's gain, then each tile's sum of squares in float32
  kClosingShares,  // float32 [rank][output], of the lanes' streams or logits. Only the layer after the last has it
  kHeads,          // float32 in a recurrent layer, whose norm can magnify their rounding
  kRates,          // float32
  kMixed,
  kMixerSquares,  // float32, of each tile that is to be normalised before it is added
  kFfnStream,
  kRouterLogits,  // float32
  kActivations,
  kPickedActivations,  // [pick][columns(kExpertDown)]
  kFfnSquares,
  kHalves,       // of a multi-token head's input
  kMixerShares,  // float32 [rank][output]: partial sums, which each rank writes
  kFfnShares,
  kBoxes,
};

MK_INLINE constexpr Box box_of(Stage reader) {
  if (reader == kAttention || reader == kRecurrence) return kHeads;
  if (reader == kOutput || reader == kDeltaOut) return kMixed;
  if (reader == kRouter || reader == kGateUp || reader == kExpertGateUp) return kFfnStream;
  if (reader == kDown) return kActivations;
  return reader == kExpertDown ? kPickedActivations : reader == kFuse ? kHalves : kMixerStream;
}

// One of the two sets. A fast worker may write pass n+1 while a slow one still reads pass n.
class Mailboxes {
 public:
  MK_INLINE constexpr Mailboxes(const Shape& shape, u32* both_sets = nullptr, int pass = 0)
      : words_(both_sets), set_(pass & 1), layers_(shape.layers), layer_words_(0), closing_words_(0), sizes_{} {
    MK_UNROLL
    for (int box = 0; box < kBoxes; ++box) layer_words_ += sizes_[box] = round_up(words(shape, Box(box)), kLineWords);
    if (shape.lane_head != kOwnLane) closing_words_ = round_up(shape.ranks * closing_width(shape), kLineWords);
  }

  MK_INLINE constexpr int set() const { return set_; }
  MK_INLINE constexpr int row_words() const { return start(layers_, kHeads) + closing_words_; }
  MK_INLINE constexpr u64 total_words() const { return 2 * u64(kMaxRows) * row_words(); }
  MK_INLINE u32* row(int index) const { return words_ + u64(set_ * kMaxRows + index) * row_words(); }
  MK_INLINE u32* box(int index, int layer, Box box) const { return row(index) + start(layer, box); }

  // What a stage reads. The head reads the first mailbox of the layer after the last.
  MK_INLINE u32* input(int index, int layer, Stage stage) const {
    return box(index, stage >= kHead ? layers_ : layer, box_of(stage));
  }
  static MK_INLINE constexpr int squares_at(const Shape& shape) { return shape.stream_width() / 2; }

  static MK_INLINE constexpr int closing_width(const Shape& shape) {
    return shape.lane_head == kJoinedLanes ? shape.outputs(kHead) : shape.stream_width();
  }

  // In words, of those that a shuffled matrix can read.
  static MK_INLINE constexpr int widest_input(const Shape& shape) {
    return greater(words(shape, kMixerStream), greater(words(shape, kMixed), words(shape, kHalves)));
  }

 private:
  static constexpr int kLineWords = 32;

  static MK_INLINE constexpr int words(const Shape& shape, Box box) {
    const auto outputs = [&](Stage stage) { return shape.has(stage) ? shape.outputs(stage) : 0; };
    const auto columns = [&](Stage stage) { return shape.has(stage) ? shape.columns(stage) : 0; };
    switch (box) {
      case kHeads:
        return greater(outputs(kQkv) / 2, outputs(kDeltaIn));
      case kRates:
        return outputs(kDeltaRates);
      case kMixed:
        return greater(columns(kOutput), columns(kDeltaOut)) / 2;
      case kRouterLogits:
        return outputs(kRouter);
      case kActivations:
        return columns(kDown) / 2;
      case kPickedActivations:
        return shape.picks * columns(kExpertDown) / 2;
      case kHalves:
        return columns(kFuse) / 2;
      case kMixerSquares:
      case kFfnSquares:
        return shape.post_norms || shape.lane_head == kAveragedLanes ? shape.tiles(kOutput) : 0;
      case kMixerShares:
      case kFfnShares:
        return shape.ranks > 1 ? shape.ranks * shape.stream_width() : 0;
      case kClosingShares:
        return 0;
      default:
        return squares_at(shape) + shape.tiles(kOutput);
    }
  }

  MK_INLINE constexpr int start(int layer, Box box) const {
    int words = layer * layer_words_;
    MK_UNROLL
    for (int other = 0; other < kBoxes; ++other) words += other < box ? sizes_[other] : 0;
    return words;
  }

  u32* words_;
  int set_;
  int layers_;
  int layer_words_;
  int closing_words_;
  int sizes_[kBoxes];
};

// Where attention's accumulators meet, in float32: [attention layer][row][head][split][head_width sums, peak, mass,
// 2 spare]. There is one set, since each entry has one reader, which empties it again.
MK_INLINE constexpr int partial_words(const Shape& shape) { return shape.head_width() + 4; }
MK_INLINE constexpr u64 partial_at(const Shape& shape, int attention_layer, int row, int head) {
  return u64((attention_layer * kMaxRows + row) * shape.heads + head) * (shape.splits * partial_words(shape));
}

constexpr int kBallotWords = 8;
constexpr int kBallotBoxes = 3;  // see vote()

}  // namespace mk
