// Where keys and values are kept, and in what form. The platform's arithmetic verbs must be declared first.
#pragma once

#include "kernel/launch.h"
#include "kernel/quad.h"

namespace mk {

// A piece is eight elements of a key or a value, as the cache stores them. In FP8 it fills only two of its words.
MK_INLINE Words to_piece(const Shape& shape, Quad even, Quad odd) {
  if (!shape.fp8_cache) return to_bf16(even, odd);
  const auto pair = [&](int i) { return to_e4m3(even[i]) | to_e4m3(odd[i]) << 8; };
  return {{pair(0) | pair(1) << 16, pair(2) | pair(3) << 16, 0, 0}};
}

MK_INLINE Words piece_to_bf16(const Shape& shape, Words piece) {
  if (!shape.fp8_cache) return piece;
  return {{e4m3_to_bf16(piece[0]), e4m3_to_bf16(piece[0] >> 16), e4m3_to_bf16(piece[1]), e4m3_to_bf16(piece[1] >> 16)}};
}

// A layer's number among the recurrent layers, or among those that attend.
MK_INLINE int layer_ordinal(const Shape& shape, const Weights& weights, int layer) {
  return shape.recurrent_layers ? load_constant(weights.layer_ordinals + layer) : layer;
}

// The block that holds a position of one KV head.
MK_INLINE u8* kv_block(const Shape& shape, const Sequence& sequence, int ordinal, int kv_head, int position) {
  constexpr int kPageBlocks = kPagePositions / kBlockPositions;
  const u32 block =
      (ordinal * shape.kv_heads + kv_head) * kPageBlocks + u32(position) % kPagePositions / kBlockPositions;
  return load_pointer(sequence.pages + u32(position) / kPagePositions) + shape.hidden_bytes() +
         u64(block) * shape.block_bytes();
}

// What attention multiplies by and adds to the cache, in a worker's own memory, as pieces. Queries are in bf16.
struct Staging {
  Words* words;
  int pieces;

  static MK_INLINE constexpr int vectors() { return kMaxQueries + 2 * kMaxRows; }
  MK_INLINE Words* query(int index) const { return words + index * pieces; }
  MK_INLINE Words* entry(bool value, int row) const { return query(kMaxQueries + value * kMaxRows + row); }
};

// The positions that one read of the cache covers: those from `begin` are cached, and those from `fresh` are staged.
struct Extent {
  int begin;
  int fresh;
  int end;

  MK_INLINE bool cached(int position) const { return u32(position - begin) < u32(fresh - begin); }
  MK_INLINE bool staged(int position) const { return u32(position - fresh) < u32(end - fresh); }
};

}  // namespace mk
