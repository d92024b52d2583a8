// What the host decides about a card and a plan. Like the model's shape, it is compiled in.
#pragma once

namespace mk {

struct Tuning {
  int shared_bytes;
  int l2_bytes;
  bool bulk_copies;     // NVIDIA has them from sm_90 on
  int bytes_per_cycle;  // one block's share of the memory bandwidth, which paces the prefetch into L2
  int in_flight_bytes;  // of weights, that a block has asked for and not yet got
  int chiplets;         // that have an L2 of their own
  int residual_tiles;   // the most tiles of the residual stream that one worker owns
  bool draft;           // if not, model_shape(kDraft) is the target's
  bool profiles = false;
  int local_ranks = 1;  // that share the card, each with an equal range of its blocks
};

}  // namespace mk
