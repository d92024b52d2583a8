// A warp's side of a matrix product: its columns of the input, and its units of each tile.
//
// Warp w multiplies units w, w + 8, ... of each tile. It polls only those columns, straight into B operands: lanes 4r
// to 4r + 3 hold row r.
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

// A warp's columns of a stage's input, in registers. Above 4,096 columns they are fetched a chunk at a time. The
// experts' down projections hold several sets: one for each of a few experts.
template <Role kRole, Stage kStage, int kSets = 1>
class Operands {
 public:
  static constexpr int kColumns = model_shape(kRole).columns(kStage);
  static constexpr int kUnits = model_shape(kRole).units(kStage);
  static constexpr int kChunks = ceil_div(kColumns, 4096);
  // Every format's slots must start where a chunk does.
  static constexpr int kChunkUnits =
      kChunks == 1 ? kUnits
                   : round_up(ceil_div(kUnits, kChunks), over_formats<true>(model_shape(kRole).formats, slot_units));
  static constexpr int kOperandVectors = 2 * ceil_div(kChunkUnits, kWarps);
  static_assert(kSets == 1 || kChunks == 1, "a chunk is gathered for one set");

  // `box` is the mailbox of this lane's row. A lane whose row is not `live` holds zeros.
  MK_INLINE Operands(Worker& worker, const u32* box, bool live) : worker_(worker), box_(box), picks_{live ? 0 : -1} {}

  // A pick of -1 is all zeros.
  MK_INLINE void choose(int set, int pick) { picks_[set] = pick; }

  // The first chunk of the residual stream brings its sums of squares along.
  template <bool kWithSquares>
  MK_INLINE void gather(int chunk) {
    constexpr int kHeld = kSets * kOperandVectors, kVectors = kHeld + (kWithSquares ? kSquareVectors : 0);
    const int first_column = (chunk * kChunkUnits + worker_.warp()) * kUnitColumns + worker_.lane() % 4 * 8;
    const int first_square = (worker_.warp() * 4 + worker_.lane() % 4) * 4;
    const u32* columns = opaque(box_ + u32(first_column) / 2);
    const u32* squares = opaque(box_ + Mailboxes::squares_at(model_shape(kRole)) + first_square);
    const auto column = [](int i) { return i % kOperandVectors / 2 * kWarps * kUnitColumns + i % 2 * 32; };
    const auto square = [](int i) { return (i - kHeld) * kWarps * 16; };
    const auto pick = [&](int i) { return picks_[i < kHeld ? i / kOperandVectors : 0]; };
    const auto address = [&](int i) {
      if (i >= kHeld) return squares + square(i);
      return columns + (kStage == kExpertDown ? pick(i) * (kColumns / 2) : 0) + column(i) / 2;
    };

    Words got[kVectors];
    MK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const bool exists =
          i >= kHeld ? first_square + square(i) < kSquareWords : kWhole || first_column + column(i) < kColumns;
      got[i] = pick(i) >= 0 && exists ? peek4(address(i)) : Words{};
    }
    worker_.watchdog.receive(got, address);
    sync_warp();
    MK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (i < kHeld)
        vectors_[i] = got[i];
      else
        squares_ += total(bit_cast<Quad>(got[i]));
    }
  }

  // This warp's share of the sum of squares of the lane's row.
  MK_INLINE float squares() const { return lane_sum<4>(squares_); }

  // This warp's share of the ring's next tile. `again` says that the first chunk has been used since its gather().
  MK_INLINE Quad product(Format format, bool again, int set = 0) {
    Quad sums[2] = {};
    MK_KEEP_LOOP
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (kChunks > 1 && again + chunk > 0) gather<false>(chunk);
      with_format<kRole>(format, [&]<Format kFormat>() { this->template multiply<kFormat>(sums, chunk, set); });
    }
    return sums[0] + sums[1];
  }

 private:
  template <Format kFormat>
  MK_INLINE void multiply(Quad (&sums)[2], int chunk, int set) const {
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
          multiply_unit(sums, units[u], vectors_ + set * kOperandVectors + vector);
    }
  }

  static constexpr int kSquareWords = reads_stream(kStage) ? kColumns / kTileOutputs : 0;
  static constexpr int kSquareVectors = ceil_div(kSquareWords, kWarps * 4 * 4);
  static constexpr bool kWhole = kColumns == kChunks * kOperandVectors / 2 * kWarps * kUnitColumns;

  Worker& worker_;
  const u32* box_;
  int picks_[kSets];
  Words vectors_[kSets * kOperandVectors];
  float squares_ = 0;
};

}  // namespace mk
