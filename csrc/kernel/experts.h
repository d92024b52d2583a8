// A feed-forward of experts. The platform's Worker and project() must be declared first.
//
// Each expert that any row has picked is read once. A row's activations are weighted before they are published, and
// the owner of a residual tile sums them over the experts in ascending order. An expert that a row did not pick adds
// nothing to it, so its bits do not depend on the other rows.
#pragma once

#include "kernel/projections.h"

namespace mk {

// A router's logit with its expert in the lowest bits, so that no two are equal and a tie goes to the lower one.
// That leaves the logit 14 bits of fraction, and its input had only 7.
struct Bid {
  u32 key;  // never 0

  static MK_INLINE Bid of(float logit, int expert) {
    const u32 rounded = lesser(greater(ordinal(logit + 0.f), u32(kMaxExperts)), kEmpty - kMaxExperts) + kMaxExperts / 2;
    return {(rounded | kMaxExperts - 1) - expert};
  }
  MK_INLINE int expert() const { return ~key % kMaxExperts; }
  MK_INLINE float logit() const { return from_ordinal(key / kMaxExperts * kMaxExperts); }
};

// Whatever the logits are, even after a wait that was given up, the picks are distinct experts.
template <class Model, class Squad>
MK_INLINE void pick_experts(Worker& worker, const Pass<Model>& pass, int layer, int row, const Squad& squad) {
  constexpr int kMostVectors = ceil_div(Model::kWidest.outputs(kRouter) / 4, Squad::kSize);
  const Shape shape = pass.shape();
  const int vectors = ceil_div(shape.outputs(kRouter) / 4, Squad::kSize);
  const auto first_of = [&](int vector) { return 4 * (vector * Squad::kSize + squad.member); };
  Route& route = worker.route();

  Words keys[kMostVectors];
  MK_UNROLL
  for (int i = 0; i < kMostVectors; ++i) keys[i] = {{first_of(i) < shape.outputs(kRouter) ? kEmpty : 0}};
  worker.watchdog.receive(keys, [&](int i) { return pass.boxes.box(row, layer, kRouterLogits) + first_of(i); });
  MK_UNROLL
  for (int i = 0; i < 4 * vectors; ++i) {
    const int expert = first_of(i / 4) + i % 4;
    const float logit = bit_cast<float>(keys[i / 4][i % 4]);
    if (shape.ffn && expert == shape.experts && squad.live) route.shared_weights[row] = times_sigmoid(1, logit);
    keys[i / 4][i % 4] = expert < shape.experts ? Bid::of(logit, expert).key : 0;
  }

  float peak = 0, mass = 0;
  u32 ceiling = kEmpty;
  MK_KEEP_LOOP
  for (int pick = 0; pick < shape.picks; ++pick) {
    u32 best = 0;
    MK_UNROLL
    for (int i = 0; i < 4 * vectors; ++i) best = greater(best, keys[i / 4][i % 4] <= ceiling ? keys[i / 4][i % 4] : 0);
    const Bid bid{squad.greatest(best)};
    if (pick == 0) peak = bid.logit();
    const float weight = exponential(bid.logit() - peak);
    if (squad.leads()) route.picks[row][pick] = bid.expert(), route.weights[row][pick] = weight;
    ceiling = bid.key - 1, mass += weight;
  }
  if (!shape.renormalises) {
    float own = 0;
    MK_UNROLL
    for (int i = 0; i < 4 * vectors; ++i)
      if (const Bid bid{keys[i / 4][i % 4]}; bid.key) own += exponential(bid.logit() - peak);
    mass = squad.sum(own);
  }
  if (squad.leads())
    for (int pick = 0; pick < shape.picks; ++pick) route.weights[row][pick] = quotient(route.weights[row][pick], mass);
}

template <class Model>
MK_LARGE void choose_route(Worker& worker, const Pass<Model>& pass, int layer) {
  const Shape shape = pass.shape();
  Route& route = worker.route();
  worker.enter(pass.place(layer, kExpertGateUp));
  worker.synchronize();
  worker.template each_squad<32>(pass.rows,
                                 [&](const auto& squad, int row) { pick_experts(worker, pass, layer, row, squad); });
  worker.synchronize();

  const int items = pass.rows * shape.picks;
  worker.each(items, [&](u32 item) {
    const int row = item / shape.picks, expert = route.picks[row][item % shape.picks];
    bool taken = false;
    for (int earlier = 0; earlier < row; ++earlier) taken |= route.pick(shape, earlier, expert) >= 0;
    route.novel[item] = taken ? kMaxExperts : expert;
    const Run& run = worker.schedule().run_of(row);
    if (u32* record = worker.launch.requests[run.request].routes; record && worker.index == 0)
      post(record + (u64(run.position(row)) * shape.layers + layer) * shape.picks + item % shape.picks, expert);
  });
  worker.synchronize();
  worker.each(items, [&](int item) {
    int below = 0, count = 0;
    for (int other = 0; other < items; ++other)
      below += route.novel[other] < route.novel[item], count += route.novel[other] < kMaxExperts;
    if (route.novel[item] < kMaxExperts) route.experts[below] = route.novel[item];
    if (item == 0) route.count = count;
  });
  worker.synchronize();
  if (worker.first_thread()) worker.announce_route(pass);
}

template <class Model>
struct ExpertSink : Sink {
  const Pass<Model>& pass;
  const Route& route;
  int layer;

  // Which of the row's picks the output belongs to.
  MK_INLINE int prepare(int row, u32 output) const {
    return route.pick(pass.shape(), row, output / pass.shape().outputs(kExpertGateUp));
  }

  MK_INLINE void take(int row, u32 output, Quad y, int pick) const { take_all(row, output, {y}, pick); }
  template <int N>
  MK_INLINE void take_all(int row, u32 output, const Quad (&y)[N], int pick) const {
    if (pick < 0) return;
    const int words = pass.shape().columns(kExpertDown) / 2;
    u32* to = pass.boxes.input(row, layer, kExpertDown) + pick * words + output / 4 % words;
    post_activations(pass.shape(), to, y, route.weights[row][pick] * kInputScale);
  }
};

// The experts' sum follows, so nothing is published yet.
template <class Model>
struct SharedExpertSink : Sink {
  const Pass<Model>& pass;
  const Route& route;

  MK_INLINE void take(int row, int output, Quad y, int) const {
    if (pass.shape().ranks > 1)
      return void(pass.shared_share(pass.shape(), row, output) = y * route.shared_weights[row]);
    Quad& residual = pass.residual(row, output);
    residual = madd(y, all(route.shared_weights[row] * pass.shape().residual_scale), residual);
  }
};

// The shared expert needs no route, so it runs while the router's logits are on their way.
template <class Model>
MK_LARGE void mix_experts(Worker& worker, const Pass<Model>& pass, int layer) {
  project<kRouter>(worker, pass, layer, FloatSink{{}, worker, pass.boxes, layer, kRouterLogits});
  if constexpr (Model::kWidest.ffn > 0)
    if (pass.shape().ffn) project<kGateUp>(worker, pass, layer, GatedSink<Model>{{}, pass, layer});
  choose_route(worker, pass, layer);
  project<kExpertGateUp>(worker, pass, layer, ExpertSink<Model>{{}, pass, worker.route(), layer});
  if constexpr (Model::kWidest.ffn > 0)
    if (pass.shape().ffn) project<kDown>(worker, pass, layer, SharedExpertSink<Model>{{}, pass, worker.route()});
  const StreamSink<Model> sink{worker, pass, layer + 1, kQkv};
  if constexpr (Model::kWidest.ranks > 1) {
    if (pass.shape().ranks > 1) {
      const AllReduce<Model> all(worker, pass, layer, kFfnShares);
      project_picked(worker, pass, layer, all.sink(pass.shape().ffn > 0));
      return add_shares(all, sink);
    }
  }
  project_picked(worker, pass, layer, sink);
}

}  // namespace mk
