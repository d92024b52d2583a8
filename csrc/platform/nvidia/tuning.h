// What the host decides about a card and a plan. Like the model's shape, it is compiled in.
#pragma once

namespace mk {

struct Tuning {
  int shared_bytes;
  int residual_tiles;   // the most tiles of the residual stream that one worker owns
  int in_flight;        // slots requested and not yet arrived: few, because polls queue behind them
  int l2_ahead;         // slots prefetched into L2 while the ring is full
  int bytes_per_cycle;  // one block's share of the memory bandwidth, which paces that prefetch
};

}  // namespace mk
