// A block's threads and shared memory. The generated source defines model_shape() and tuning() before this.
#pragma once

#include "platform/nvidia/intrinsics.h"

#include "kernel/worker_base.h"

namespace mk {

// Eight consumer warps run the stages. A thread of the ninth warp fetches their weights, and the tenth warp
// multiplies the outliers.
constexpr int kLanes = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr int kBlockThreads = kThreads + 2 * kLanes;

// A ring slot holds up to 1,024 columns of one tile: two units for each warp.
constexpr int kWarpUnits = 2;
constexpr int kSlotUnits = kWarpUnits * kWarps;
constexpr bool kAllPacked = model_shape().formats == 1u << static_cast<int>(Format::kPacked);
constexpr int kSlotBytes = kSlotUnits * unit_bytes(kAllPacked ? Format::kPacked : Format::kBf16);

// Outputs, over all rows, that the warps sum between two barriers.
constexpr int kBatchOutputs = 256;
static_assert(kMaxHeadDim <= kBatchOutputs, "attention merges a head through the same buffers");

// Tiles in a batch, whose rows are then batch_tiles(rows) * kTileOutputs apart.
MK_INLINE int batch_tiles(int rows) { return rows > 4 ? 2 : rows > 2 ? 4 : 8; }

// The warps hand sums to each other through two of these in turn, so one barrier for each handover is enough.
struct Handover {
  Quad sums[kWarps][kBatchOutputs / 4];
  float scalars[kWarps][8];
};

constexpr int kMaxSlots = 16;

struct Locals {
  Handover handover[2];
  Quad outlier_sums[2][kBatchOutputs / 4];
  Quad residual[kMaxRows][tuning().residual_tiles * kTileOutputs / 4];
  Matrix matrices[model_shape().matrices()];  // copies, since a miss in global memory would hold up the stream
  Span spans[kHead + 1];
  u64 full[kMaxSlots];
  u64 empty[kMaxSlots];
  u64 outliers_wanted;
  u64 outliers_ready;
  volatile u32 finished;
};

constexpr int kSlots = lesser(kMaxSlots, (tuning().shared_bytes - round_up(sizeof(Locals), 128)) / kSlotBytes);
static_assert(kSlots >= 2, "shared memory must hold a ring of two slots");
constexpr int kInFlight = lesser(tuning().in_flight, kSlots);

struct Shared : Locals {
  alignas(128) Words ring[kSlots][kSlotBytes / sizeof(Words)];
};
static_assert(sizeof(Shared) <= tuning().shared_bytes, "the block must fit the card's shared memory");

MK_INLINE Shared& shared() { return *static_cast<Shared*>(shared_memory()); }

// The stage at a place that has a matrix or attention.
MK_INLINE Stage stage_at(int place) {
  return place == model_shape().place(0, kHead) ? kHead : Stage(place % kLayerStages);
}

MK_INLINE int places_in_pass(bool with_head) { return model_shape().place(0, kHead) + with_head; }

// A small model leaves some workers with nothing to fetch.
MK_INLINE bool owns_tiles() {
  int tiles = 0;
  for (const Span& span : shared().spans) tiles += span.count;
  return tiles > 0;
}

MK_INLINE float shuffle_xor(float value, int distance) {
  return bit_cast<float>(shuffle_xor(bit_cast<u32>(value), distance));
}

// Sums over the lanes whose numbers differ only in the bits from kFirst up to kEnd. All get the same bits.
template <int kFirst, int kEnd>
MK_INLINE float lane_sum(float value) {
  MK_UNROLL
  for (int distance = kFirst; distance < kEnd; distance *= 2) value += shuffle_xor(value, distance);
  return value;
}

}  // namespace mk
