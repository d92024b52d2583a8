// A block's threads and shared memory. The generated source defines model_shape() and tuning() before this.
#pragma once

#include "platform/nvidia/lanes.h"

#include "kernel/worker_base.h"

namespace mk {

// Eight consumer warps run the stages. The ninth warp fetches their weights, and the tenth multiplies the outliers.
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr int kBlockThreads = kThreads + 2 * kLanes;

// Outputs, over all rows, that the warps sum between two barriers.
constexpr int kBatchOutputs = 256;
static_assert(kMaxHeadDim <= kBatchOutputs, "attention merges a head through the same buffers");

// Tiles in a batch, whose rows are then batch_tiles(rows) * kTileOutputs apart.
MK_INLINE int batch_tiles(int rows) { return rows > 4 ? 2 : rows > 2 ? 4 : 8; }

// The warps hand sums to each other through two of these in turn, so one barrier for each handover is enough.
union Handover {
  struct {
    Quad sums[kWarps][kBatchOutputs / 4];
    float scalars[kWarps][8];
  };
  Words staged[Staging::vectors() * model_shape().cache_width() / 8];
};

// A card with few multiprocessors gives each too much of the residual stream to keep in shared memory.
constexpr bool kResidualIsLocal = tuning().residual_tiles <= 4;
constexpr int kMaxSlots = 16;

struct Locals {
  Handover handover[2];
  Quad outlier_sums[2][kBatchOutputs / 4];
  Quad residual[kMaxRows][kResidualIsLocal ? tuning().residual_tiles * kTileOutputs / 4 : 1];
  Matrix matrices[model_shape().matrices()];  // copies, since a miss in global memory would hold up the stream
  Span spans[kHead + 1];
  u64 full[kMaxSlots];
  u64 empty[kMaxSlots];
  u64 outliers_wanted;
  u64 outliers_ready;
  volatile u32 finished;
};

// A ring slot holds two units of one tile for each warp, or one where the ring would otherwise be too short.
constexpr int kRingBytes = tuning().shared_bytes - round_up(sizeof(Locals), 128);
constexpr bool kAllPacked = model_shape().formats == 1u << static_cast<int>(Format::kPacked);
constexpr int kLargestUnitBytes = unit_bytes(kAllPacked ? Format::kPacked : Format::kBf16);
constexpr int kWarpUnits = kRingBytes >= 3 * 2 * kWarps * kLargestUnitBytes ? 2 : 1;
constexpr int kSlotUnits = kWarpUnits * kWarps;
constexpr int kSlotBytes = kSlotUnits * kLargestUnitBytes;
constexpr int kSlots = lesser(kMaxSlots, kRingBytes / kSlotBytes);
static_assert(kSlots >= 3, "shared memory must hold a ring of three slots");

// Slots requested and not yet arrived. Under about 48 KB starves the memory bus, and polls queue behind more. Most
// tiles are as wide as the residual stream, and a tile's last slot may be part empty.
constexpr int kTypicalSlotBytes =
    model_shape().units(kQkv) * kLargestUnitBytes / ceil_div(model_shape().units(kQkv), kSlotUnits);
constexpr int kInFlight = lesser(kSlots - 1, greater(2, (48 * 1024 + kTypicalSlotBytes / 2) / kTypicalSlotBytes));
// Slots prefetched into L2 while the ring is full.
constexpr int kPrefetched = tuning().bulk_copies ? 192 * 1024 / kSlotBytes : 0;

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

}  // namespace mk
