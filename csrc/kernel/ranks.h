// The all-reduce of tensor parallelism. Each rank has its share of a product's columns, and the whole residual stream.
//
// All ranks have the same plan. A tile's owner pushes its partial sums into every rank's mailbox, and then adds up what
// it finds in its own, in rank order. So every rank's stream has the same bits, and no load leaves the device.
//
// Under Delayed Tensor Parallelism the ranks are the model's lanes, and their streams differ. A lane adds its own
// product at once, and those of the others from `delay` layers before, which have long since arrived.
#pragma once

#include "kernel/schedule.h"

namespace mk {

// Where each rank's partial sums lie in a mailbox.
template <class Model>
struct Shares {
  Worker& worker;
  const Pass<Model>& pass;
  int layer;
  Box box;
  int width;

  MK_INLINE u32* at(int row, int rank, int output, int layers_back = 0) const {
    return pass.boxes.box(row, layer - layers_back, box) + rank * width + output;
  }

  // Over the ranks whose bits are set. Other ranks' shares are those of `delay` layers before.
  MK_INLINE Quad sum(int row, int output, u32 ranks = ~0u, int delay = 0) const {
    constexpr int kMost = Model::kWidest.ranks;
    const int own = opaque(worker.launch.rank);
    Words got[kMost];
    MK_UNROLL
    for (int rank = 0; rank < kMost; ++rank)
      got[rank] = {{rank < pass.shape().ranks && ranks >> rank & 1 ? kEmpty : 0}};
    worker.watchdog.template receive<true>(got,
                                           [&](int rank) { return at(row, rank, output, rank == own ? 0 : delay); });
    Quad total{};
    MK_UNROLL
    for (int rank = 0; rank < kMost; ++rank) total = total + bit_cast<Quad>(got[rank]);
    return total;
  }
};

template <class Model>
struct PushSink {
  static constexpr bool kSumsTiles = false;
  Shares<Model> shares;
  u32 ranks = ~0u;           // a bit for each that is to get them
  bool with_shared = false;  // whether the shared expert's share is added first

  MK_INLINE int prepare(int, int) const { return 0; }

  MK_INLINE void take(int row, int output, Quad y, int) const {
    const Pass<Model>& pass = shares.pass;
    if (with_shared) y = y + pass.shared_share(pass.shape(), row, output);
    const u64 offset = shares.at(row, opaque(shares.worker.launch.rank), output) - pass.instance.mailboxes;
    MK_UNROLL
    for (int rank = 0; rank < Model::kWidest.ranks; ++rank)
      if (rank < pass.shape().ranks && ranks >> rank & 1) post_peer4(pass.instance.peers[rank] + offset, postable(y));
  }
};

// A mixer's or a feed-forward's product, on its way into the stream.
template <class Model>
struct AllReduce {
  Shares<Model> shares;

  MK_INLINE AllReduce(Worker& worker, const Pass<Model>& pass, int layer, Box box)
      : shares{worker, pass, opaque(layer), box, pass.shape().stream_width()} {}

  MK_INLINE PushSink<Model> sink(bool with_shared = false) const {
    const Shape shape = shares.pass.shape();
    const bool wanted = shares.layer < shape.delay && !shape.apart_early ||
                        shares.layer + shape.delay < shape.layers && !shape.apart_late;
    return {shares, wanted ? ~0u : own(), with_shared};
  }

  MK_INLINE Quad sum(int row, int output) const {
    const Shape shape = shares.pass.shape();
    const bool early = shape.delay && shares.layer < shape.delay, apart = early ? shape.apart_early : shape.apart_late;
    const Quad total = shares.sum(row, output, apart ? own() : ~0u, early ? 0 : shape.delay);
    return apart ? total * shape.apart_scale : total;
  }

  MK_INLINE u32 own() const { return 1u << shares.worker.launch.rank; }
};

}  // namespace mk
