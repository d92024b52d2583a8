// What the shared GPU code needs to know of NVIDIA's warps. The generated source defines tuning() first.
#pragma once

#include "platform/nvidia/intrinsics.h"

#include "platform/gpu/codes.h"
#include "platform/nvidia/layout.h"

namespace mk {

using nvidia::piece_position;

constexpr int kLanes = 32;
constexpr int kProducerWarps = 1;
constexpr int kFullArrivals = tuning().bulk_copies ? 1 : kLanes;
constexpr int kLeastSlots = 3;
constexpr int kMostLocalResidualTiles = 4;
// Of a recurrent head's matrix, for each squad. Before sm_90 its shuffles take more registers.
constexpr int kSquadMatrixRows = tuning().bulk_copies ? 4 : 2;

MK_INLINE int worker_index() { return block_index(); }

// Lane 4r + q holds quarter q of row r's inputs. Of a product, it holds outputs r and r + 8 of rows 2q and 2q + 1.
MK_INLINE int row_of(u32 lane) { return lane / 4; }
MK_INLINE int quarter_of(u32 lane) { return lane % 4; }
MK_INLINE int side_of(u32) { return 0; }
constexpr int kQuarterDistance = 1;
MK_INLINE int sum_row(u32 lane, int i) { return 2 * quarter_of(lane) + i % 2; }
MK_INLINE int sum_output(u32 lane, int i) { return row_of(lane) + i / 2 * 8; }

template <int kArrivals>
struct Barrier {
  u64 word;

  MK_INLINE void init() { barrier_init(&word, kArrivals); }
  MK_INLINE void arrive() { barrier_arrive(&word); }
  // Whether the phase of this parity is complete.
  MK_INLINE bool passed(u32 parity) { return barrier_passed(&word, parity); }
};

// The block's first threads wait for each other.
template <int kThreads>
struct Meeting {
  MK_INLINE void init() {}
  MK_INLINE void attend(int) { sync_first<kThreads>(); }
};

// Also two negative zeros: adding them leaves a product as it is, and sm_80 has no mul.bf16x2.
constexpr u32 kBf16Signs = 0x80008000u;

MK_INLINE constexpr u32 bf16_powers(int exponent) { return 0x00800080u * (127 + exponent); }

// Two e4m3 codes, from the low half of a word.
MK_INLINE u32 e4m3_to_bf16(u32 codes) {
  return madd_bf16(shrunken_e4m3(permute_bytes(codes, 0, 0x1404)), bf16_powers(120), kBf16Signs);
}

}  // namespace mk
