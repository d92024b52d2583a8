// The experts that a layer's rows have picked, and each worker's share of their tiles.
#pragma once

#include "kernel/launch.h"

namespace mk {

// Every worker works out its own copy.
struct Route {
  u16 picks[kMaxRows][kMaxPicks];  // the likeliest first
  float weights[kMaxRows][kMaxPicks];
  float shared_weights[kMaxRows];
  u16 novel[kMaxRows * kMaxPicks];    // each pick, or kMaxExperts if an earlier row has it too
  u16 experts[kMaxRows * kMaxPicks];  // those that any row has picked, ascending
  int count;

  // Which of the row's picks the expert is, or -1.
  MK_INLINE int pick(const Shape& shape, int row, int expert) const {
    int found = -1;
    MK_UNROLL
    for (int i = 0; i < shape.picks; ++i) found = picks[row][i] == expert ? i : found;
    return found;
  }
};

// The plan deals out the gate and up tiles of one row's experts, laid end to end. With more experts, every worker's
// share grows alike. A share that the plan leaves empty stays so, and no other becomes so.
class GateUpShare {
 public:
  MK_INLINE GateUpShare(const Shape& shape, Span planned, u32 experts)
      : tiles_(shape.tiles(kExpertGateUp)),
        begin_(planned.first * experts / shape.picks),
        end_((planned.first + planned.count) * experts / shape.picks) {}

  // A segment is the part of the share that lies in one expert.
  MK_INLINE int segments() const { return (end_ - 1) / tiles_ - begin_ / tiles_ + 1; }
  MK_INLINE Span segment(const Route& route, int index) const {
    const u32 place = begin_ / tiles_ + index, first = greater(begin_, place * tiles_);
    return {int(route.experts[place] * tiles_ + first - place * tiles_),
            int(lesser(end_, (place + 1) * tiles_) - first)};
  }

 private:
  u32 tiles_;
  u32 begin_;
  u32 end_;
};

}  // namespace mk
