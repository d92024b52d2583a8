// What a multi-token head adds to a pass. Otherwise it is a draft model of one layer. The platform's Worker and
// project() must be declared first.
#pragma once

#include "kernel/projections.h"

namespace mk {

// In place of the embedding.
template <class Model>
MK_LARGE void fuse(Worker& worker, const Pass<Model>& pass) {
  const int workers = worker.launch.workers;
  worker.enter(pass.place(0, kFuse) - 1);
  const int halves = (2 * pass.rows + worker.index) / workers;
  worker.each_squad<32>(halves, [&](const auto& squad, int own) {
    const int item = workers - 1 - worker.index + own * workers, row = item / 2;
    const Run& run = worker.schedule().run_of(row);
    fuse_half(pass.shape(), pass.weights(), worker.launch.requests[run.request].sequences[kTarget], squad,
              token_of(worker, row), run.position(row), item % 2,
              [&](int column, Quad x) { publish(pass.boxes.input(row, 0, kFuse), column, x * kInputScale); });
  });
  project<kFuse>(worker, pass, 0, StreamSink<Model>{worker, pass, 0, kQkv, true});
}

// Where the target has not been yet, the head leaves its own hidden state for its next guess.
template <class Model>
struct HiddenSink : Sink {
  Worker& worker;
  const Pass<Model>& pass;

  MK_INLINE void take(int row, int output, Quad residual, int) const {
    const Run& run = worker.schedule().run_of(row);
    if (run.position(row) < worker.schedule().seats[run.request].computed[kTarget] || worker.watchdog.gave_up()) return;
    keep_hidden(pass.shape(), pass.weights(), worker.launch.requests[run.request].sequences[kTarget], run.position(row),
                output, residual);
  }
};

template <class Model>
MK_INLINE void keep_hidden_states(Worker& worker, const Pass<Model>& pass) {
  worker.synchronize();
  worker.produce(pass.span(kOutput), pass.rows, HiddenSink<Model>{{}, worker, pass},
                 [&](int row, int output) { return pass.residual(row, output); });
}

}  // namespace mk
