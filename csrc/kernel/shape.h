// A model's sizes, and everything that follows from them. A GPU has them as constants, the CPU as run-time values.
#pragma once

#include "kernel/format.h"

namespace mk {

// In the order they run. Those before the head repeat in every layer, and a model has only some of them.
enum Stage : int {
  kFuse,  // a multi-token head's input
  kQkv,
  kAttention,
  kOutput,
  kDeltaIn,  // these four take the place of those three in a recurrent layer
  kDeltaRates,
  kRecurrence,
  kDeltaOut,
  kRouter,
  kGateUp,  // beside experts, the dense feed-forward is the shared expert
  kExpertGateUp,
  kDown,
  kExpertDown,
  kHead,
  kScreen,  // may take the head's place: see screen.h
  kVote,
};
constexpr int kLayerStages = kHead;
constexpr int kPlannedStages = kVote;

// These multiply the RMS-normalised residual stream.
MK_INLINE constexpr bool reads_stream(Stage stage) {
  return stage == kQkv || stage == kDeltaIn || stage == kDeltaRates || stage == kRouter || stage == kGateUp ||
         stage == kExpertGateUp || stage == kHead || stage == kScreen;
}
// The experts' matrices are stacked into one.
MK_INLINE constexpr bool is_stacked(Stage stage) { return stage == kExpertGateUp || stage == kExpertDown; }

enum LayerKind : u32 { kFull, kWindowed, kRecurrent };

// A launch runs the model whose tokens are wanted, and may run a smaller one to guess them.
enum Role : int { kTarget, kDraft };
constexpr int kRoles = 2;

constexpr int kMaxRanks = 8;

// What the LM head of a model with lanes reads. Every other model's ranks have one stream, and read their own.
enum LaneHead : int {
  kOwnLane,
  kSummedLanes,    // before the last norm
  kAveragedLanes,  // after it
  kJoinedLanes,    // each rank has its lane's columns of the head, and not its share of the vocabulary
};

// One rank's share of a model, but for `vocabulary`.
struct Shape {
  int layers;
  int hidden;
  int ffn;  // 0 if there are only experts
  int heads;
  int kv_heads;
  int head_dim;
  int vocabulary;
  int window;  // positions that a windowed layer sees, its own included; 0 if no layer is windowed
  int splits;  // attention's accumulators: page p goes to accumulator p mod splits

  int experts;
  int picks;  // experts for each row
  int expert_ffn;

  int recurrent_layers;
  int delta_key_heads;
  int delta_heads;
  int delta_key_dim;
  int delta_value_dim;

  int ranks = 1;
  int delay;          // see ranks.h
  bool apart_early;   // lanes exchange nothing in the first `delay` layers
  bool apart_late;    // or in the rest
  float apart_scale;  // of a lane's own product, in such a layer
  int lane_head;      // a LaneHead

  float norm_epsilon;
  float query_scale;
  float embedding_scale = 1;
  float residual_scale = 1;  // of what a layer adds to the stream
  float gate_slope = 1;      // the activation is gate x sigmoid(slope x gate) x up
  float gate_limit;          // if not 0, the gate and up are clamped, and 1 is added to up
  bool gelu;                 // the tanh approximation, in place of the slope
  bool qk_norm;
  bool local_rope;       // windowed layers have a RoPE table of their own
  bool gated_attention;  // the QKV projection also makes a gate for each element of each head
  bool sinks;            // each head has a score with no value
  bool post_norms;       // what a layer adds to the stream is normalised first
  bool renormalises;     // a row's experts' weights sum to 1
  bool keeps_hidden;     // each position's last hidden state, for a multi-token head
  bool fuses;            // this is such a head

  bool biased;             // some matrix has a bias
  bool float16_embedding;  // else bf16
  bool fp8_cache;          // else bf16
  bool shuffled;           // some matrix is
  bool screened;           // the head has a screen
  u32 formats;             // bit f is set if some matrix, the screen aside, has Format f

  // Sizes padded with zeros, so that every mailbox is a whole number of 16-byte loads.
  MK_INLINE constexpr int stream_width() const { return round_up(hidden, 4 * kTileOutputs); }
  MK_INLINE constexpr int head_width() const { return round_up(head_dim, 8); }
  MK_INLINE constexpr int key_width() const { return round_up(delta_key_dim, 8); }
  MK_INLINE constexpr int value_width() const { return round_up(delta_value_dim, 8); }
  // A recurrent layer's queries, keys and values. Its gates follow them.
  MK_INLINE constexpr int delta_channels() const {
    return 2 * delta_key_heads * key_width() + delta_heads * value_width();
  }

  MK_INLINE constexpr bool has(Stage stage) const {
    if (stage == kFuse) return fuses;
    if (stage == kScreen) return screened;
    if (stage >= kDeltaIn && stage <= kDeltaOut) return recurrent_layers > 0;
    if (stage == kGateUp || stage == kDown) return ffn > 0;
    return stage == kRouter || is_stacked(stage) ? experts > 0 : true;
  }

  MK_INLINE constexpr int columns(Stage stage) const {
    if (stage == kOutput) return heads * head_width();
    if (stage == kDown) return round_up(ffn, 8);
    if (experts && stage == kExpertDown) return round_up(expert_ffn, 8);
    if (recurrent_layers && stage == kDeltaOut) return delta_heads * value_width();
    return fuses && stage == kFuse ? 2 * stream_width() : stream_width();
  }
  MK_INLINE constexpr int units(Stage stage) const { return ceil_div(columns(stage), kUnitColumns); }

  // Of one expert, where they are stacked.
  MK_INLINE constexpr int outputs(Stage stage) const {
    const int needed = stage == kQkv            ? (heads + 2 * kv_heads + gated_attention * heads) * head_width()
                       : stage == kDeltaIn      ? delta_channels() + columns(kDeltaOut)
                       : stage == kDeltaRates   ? 2 * delta_heads
                       : stage == kRouter       ? experts + (ffn > 0)
                       : stage == kGateUp       ? 2 * columns(kDown)
                       : stage == kExpertGateUp ? 2 * columns(kExpertDown)
                       : stage >= kHead         ? ceil_div(vocabulary, head_ranks())
                                                : stream_width();
    return round_up(needed, kTileOutputs);
  }
  MK_INLINE constexpr int head_ranks() const { return lane_head == kJoinedLanes ? 1 : greater(ranks, 1); }
  // Every rank's arrays over the vocabulary are this wide, though it uses only its share.
  MK_INLINE constexpr int logit_width() const { return head_ranks() * outputs(kHead); }
  MK_INLINE constexpr int first_logit(int rank) const { return head_ranks() > 1 ? rank * outputs(kHead) : 0; }
  MK_INLINE constexpr int tiles(Stage stage) const { return outputs(stage) / kTileOutputs; }

  // Places number the model's stages in the order they run. The head and the vote follow the last layer.
  MK_INLINE constexpr int layer_places(Stage before = kHead) const {
    int count = 0;
    MK_UNROLL
    for (int stage = 0; stage < kLayerStages; ++stage) count += stage < before && has(Stage(stage));
    return count;
  }
  MK_INLINE constexpr int place(int layer, Stage stage) const {
    return stage >= kHead ? layers * layer_places() + stage - kHead : layer * layer_places() + layer_places(stage);
  }
  MK_INLINE constexpr Stage stage_at(int place) const {
    if (place >= layers * layer_places()) return Stage(kHead + place - layers * layer_places());
    u64 stages = 0;
    MK_UNROLL
    for (int stage = kLayerStages - 1; stage >= 0; --stage) stages = has(Stage(stage)) ? stages << 4 | stage : stages;
    return Stage(stages >> u32(place) % layer_places() * 4 & 15);
  }
  MK_INLINE constexpr int matrices() const { return place(0, kVote); }

  MK_INLINE constexpr u32 formats_of(Stage stage) const {
    return stage == kScreen ? 1u << int(Format::kInt8) : formats;
  }

  // A KV page is any hidden states, [position][stream_width] in bf16, and then [attention layer][KV head][block][keys,
  // values], each kBlockPositions by cache_width(). The order inside a block is the platform's: see
  // platform/*/layout.h.
  MK_INLINE constexpr int attention_layers() const { return greater(layers - recurrent_layers, 1); }
  MK_INLINE constexpr int cache_width() const { return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256; }
  MK_INLINE constexpr int cache_element_bytes() const { return fp8_cache ? 1 : 2; }
  MK_INLINE constexpr int block_bytes() const { return 2 * kBlockPositions * cache_width() * cache_element_bytes(); }
  MK_INLINE constexpr int hidden_bytes() const { return keeps_hidden ? kPagePositions * stream_width() * 2 : 0; }
  MK_INLINE constexpr u64 page_bytes() const {
    return hidden_bytes() + u64(attention_layers()) * kv_heads * (kPagePositions / kBlockPositions) * block_bytes();
  }

  // A multi-token head reads the hidden state of the position before, so it has no position 0.
  MK_INLINE constexpr int first_position() const { return fuses; }
};

}  // namespace mk
