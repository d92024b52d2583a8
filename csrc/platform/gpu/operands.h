// A slice's part of a matrix product: its columns of the input, and its units of each tile.
//
// Slice s multiplies units s, s + 8, ... of each tile. It polls only those columns, straight into B operands. The
// vendor's Unit must be declared first.
#pragma once

#include "platform/gpu/worker.h"

namespace mk {

// Like FromMemory.
struct FromRing {
  Worker& worker;

  MK_INLINE const u8* slot(int) const { return worker.ring.acquire(worker.watchdog, worker.lane()); }
  template <int kCount>
  MK_INLINE Words words(const u8* from) const {
    return load_copied<kCount>(reinterpret_cast<const u32*>(from));
  }
};

// A slice's columns of a stage's input, in registers. Above kMostColumns they are fetched a chunk at a time, which
// changes no bit. The experts' down projections hold several sets: one for each of a few experts.
template <Role kRole, Stage kStage, int kSets = 1, int kMostColumns = 4096>
class Operands {
 public:
  static constexpr u32 kOwnFormats = model_shape(kRole).formats_of(kStage);
  static constexpr int kColumns = model_shape(kRole).columns(kStage);
  static constexpr int kUnits = model_shape(kRole).units(kStage);
  static constexpr int kChunks = ceil_div(kColumns, kMostColumns);
  // Every format's slots must start where a chunk does.
  static constexpr int kChunkUnits =
      kChunks == 1 ? kUnits : round_up(ceil_div(kUnits, kChunks), over_formats<true>(kOwnFormats, slot_units));
  static constexpr int kOperandVectors = 2 * ceil_div(kChunkUnits, kSlices);
  static_assert(kSets == 1 || kChunks == 1, "a chunk is gathered for one set");

  // `box` is the mailbox of this lane's row. A lane whose row is not `live` holds zeros.
  MK_INLINE Operands(Worker& worker, const u32* box, bool live) : worker_(worker), box_(box), picks_{live ? 0 : -1} {}

  // A pick of -1 is all zeros.
  MK_INLINE void choose(int set, int pick) { picks_[set] = pick; }

  // The first chunk of the residual stream brings its sums of squares along.
  template <bool kWithSquares>
  MK_INLINE void gather(int chunk) {
    constexpr int kHeld = kSets * kOperandVectors, kVectors = kHeld + (kWithSquares ? kSquareVectors : 0);
    const int first_column = (chunk * kChunkUnits + worker_.slice()) * kUnitColumns + quarter_of(worker_.lane()) * 8;
    const int first_square = (worker_.slice() * 4 + quarter_of(worker_.lane())) * 4;
    const u32* columns = opaque(box_ + u32(first_column) / 2);
    const u32* squares = opaque(box_ + Mailboxes::squares_at(model_shape(kRole)) + first_square);
    const auto column = [](int i) { return i % kOperandVectors / 2 * kSlices * kUnitColumns + i % 2 * 32; };
    const auto square = [](int i) { return (i - kHeld) * kSlices * 16; };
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

  // This slice's share of the sum of squares of the lane's row.
  MK_INLINE float squares() const { return quarters_sum(squares_); }

  // This slice's share of the ring's next tile. `again` says that the first chunk has been used since its gather().
  MK_INLINE Quad product(Format format, bool again, int set = 0) {
    return product<kOwnFormats>(format, again, set, FromRing{worker_});
  }

  // The same of a tile that `source` gives, in one of the set kFormats.
  template <u32 kFormats, class Source>
  MK_INLINE Quad product(Format format, bool again, int set, Source source) {
    Quad sums[2] = {};
    MK_KEEP_LOOP
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (kChunks > 1 && again + chunk > 0) gather<false>(chunk);
      with_format<kFormats>(format,
                            [&]<Format kFormat>() { this->template multiply<kFormat>(sums, chunk, set, source); });
    }
    return own_sum(sums, worker_.lane());
  }

 private:
  template <Format kFormat, class Source>
  MK_INLINE void multiply(Quad (&sums)[2], int chunk, int set, Source source) const {
    constexpr int kSliceUnits = slice_units(kFormat), kSlotUnits = slot_units(kFormat),
                  kChunkSlots = ceil_div(kChunkUnits, kSlotUnits);
    MK_UNROLL
    for (int slot = 0; slot < kChunkSlots; ++slot) {
      const int units_left = kUnits - chunk * kChunkUnits - slot * kSlotUnits;
      if (kUnits % kChunkUnits != 0 && units_left <= 0) break;
      const int first = worker_.warp() * kSides;
      const u8* from = source.slot((kUnits - units_left) * unit_bytes(kFormat)) + first * unit_bytes(kFormat);
      // A unit past the last has zeros on both sides, which is cheaper than a branch.
      Unit<kFormat> units[kSliceUnits * kSides];
      MK_UNROLL
      for (int i = 0; i < kSliceUnits * kSides; ++i) {
        const int offset = i / kSides * kSlices + i % kSides;
        if ((slot * kSliceUnits + i / kSides) * 2 >= kOperandVectors) break;
        if (kUnits % kSlotUnits == 0 || first + offset < units_left)
          units[i].load(from + offset * unit_bytes(kFormat), worker_.lane(), source);
      }
      MK_UNROLL
      for (int i = 0; i < kSliceUnits * kSides; ++i)
        if (const int vector = (slot * kSliceUnits + i / kSides) * 2; vector < kOperandVectors)
          units[i].multiply(sums, i % kSides, vectors_ + set * kOperandVectors + vector);
    }
  }

  static constexpr int kSquareWords = reads_stream(kStage) ? kColumns / kTileOutputs : 0;
  static constexpr int kSquareVectors = ceil_div(kSquareWords, kSlices * 4 * 4);
  static constexpr bool kWhole = kColumns == kChunks * kOperandVectors / 2 * kSlices * kUnitColumns;

  Worker& worker_;
  const u32* box_;
  int picks_[kSets];
  Words vectors_[kSets * kOperandVectors];
  float squares_ = 0;
};

}  // namespace mk
