// A model's sizes, and everything that follows from them. A GPU has them as constants, the CPU as run-time values.
#pragma once

#include "kernel/format.h"

namespace mk {

// The first five repeat in every layer.
enum Stage : int { kQkv, kAttention, kOutput, kGateUp, kDown, kHead, kVote };
constexpr int kLayerStages = kHead;

// A launch runs the model whose tokens are wanted, and may run a smaller one to guess them.
enum Role : int { kTarget, kDraft };
constexpr int kRoles = 2;

struct Shape {
  int layers;
  int hidden;
  int ffn;
  int heads;
  int kv_heads;
  int head_dim;
  int vocabulary;
  int window;  // positions that a windowed layer sees, its own included; 0 if no layer is windowed
  int splits;  // attention's accumulators: page p goes to accumulator p mod splits
  float norm_epsilon;
  float query_scale;
  bool qk_norm;
  bool biased;             // some matrix has a bias
  bool float16_embedding;  // else bf16
  bool fp8_cache;          // else bf16
  bool shuffled;           // some matrix is
  u32 formats;             // bit f is set if some matrix has Format f

  // Sizes padded with zeros, so that every mailbox is a whole number of 16-byte loads.
  MK_INLINE constexpr int stream_width() const { return round_up(hidden, 4 * kTileOutputs); }
  MK_INLINE constexpr int head_width() const { return round_up(head_dim, 8); }
  MK_INLINE constexpr int ffn_width() const { return round_up(ffn, 8); }

  MK_INLINE constexpr int columns(Stage stage) const {
    return stage == kOutput ? heads * head_width() : stage == kDown ? ffn_width() : stream_width();
  }
  MK_INLINE constexpr int units(Stage stage) const { return ceil_div(columns(stage), kUnitColumns); }
  MK_INLINE constexpr int outputs(Stage stage) const {
    const int needed = stage == kQkv      ? (heads + 2 * kv_heads) * head_width()
                       : stage == kGateUp ? 2 * ffn_width()
                       : stage == kHead   ? vocabulary
                                          : stream_width();
    return round_up(needed, kTileOutputs);
  }

  // Places number the stages of a pass in the order they run. The head and the vote follow the last layer.
  MK_INLINE constexpr int place(int layer, Stage stage) const {
    return (stage >= kHead ? layers - 1 : layer) * kLayerStages + stage;
  }
  MK_INLINE constexpr int matrices() const { return place(0, kHead) + 1; }

  MK_INLINE constexpr bool uses(Format format) const { return formats >> static_cast<int>(format) & 1; }

  // A KV page is [layer][KV head][block][keys, values], each kBlockPositions by cache_width(). The order inside a
  // block is the platform's: see platform/*/layout.h.
  MK_INLINE constexpr int cache_width() const { return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256; }
  MK_INLINE constexpr int cache_element_bytes() const { return fp8_cache ? 1 : 2; }
  MK_INLINE constexpr int block_bytes() const { return 2 * kBlockPositions * cache_width() * cache_element_bytes(); }
  MK_INLINE constexpr u64 page_bytes() const {
    return u64(layers) * kv_heads * (kPagePositions / kBlockPositions) * block_bytes();
  }
};

// These stages multiply the RMS-normalised residual stream.
MK_INLINE constexpr bool reads_stream(Stage stage) { return stage == kQkv || stage == kGateUp || stage == kHead; }

}  // namespace mk
