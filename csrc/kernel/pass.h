// One pass of the schedule's rows through a model. The platform's Worker and project() must be declared first.
#pragma once

#include "kernel/attention.h"
#include "kernel/experts.h"
#include "kernel/multi_token.h"
#include "kernel/recurrence.h"
#include "kernel/sampler.h"

namespace mk {

// Each worker empties its share of what the model's previous pass wrote, for its next one.
MK_INLINE void empty_mailboxes(Worker& worker, const Mailboxes& boxes, int rows) {
  const int vectors = rows * boxes.row_words() / 4;
  const int share = ceil_div(vectors, worker.launch.workers), first = worker.index * share;
  worker.each(lesser(share, vectors - first), [&](int i) { store4(boxes.row(0) + 4 * (first + i), empty_words()); });
}

// Only what Model::kWidest has is compiled.

template <class Model>
MK_INLINE void start_stream(Worker& worker, const Pass<Model>& pass) {
  if constexpr (Model::kWidest.fuses)
    if (pass.shape().fuses) return fuse(worker, pass);
  embed(worker, pass);
}

template <class Model>
MK_INLINE void mix(Worker& worker, const Pass<Model>& pass, int layer) {
  if constexpr (Model::kWidest.recurrent_layers > 0)
    if (load_constant(pass.weights().layer_kinds + layer) == kRecurrent) return mix_recurrently(worker, pass, layer);
  project<kQkv>(worker, pass, layer, HeadsSink{{}, pass.boxes, layer});
  attend(worker, pass, layer);
  project_into_stream<kOutput>(worker, pass, layer);
}

template <class Model>
MK_INLINE void feed_forward(Worker& worker, const Pass<Model>& pass, int layer) {
  if constexpr (Model::kWidest.experts > 0)
    if (pass.shape().experts) return mix_experts(worker, pass, layer);
  if constexpr (Model::kWidest.ffn > 0) {
    project<kGateUp>(worker, pass, layer, GatedSink<Model>{{}, pass, layer});
    project_into_stream<kDown>(worker, pass, layer);
  }
}

// Leaves the logits where the rows say.
template <class Model>
MK_LARGE void run_pass(Worker& worker, const Model& model) {
  Schedule& schedule = worker.schedule();
  const int number = schedule.passes[model.role];
  Pass<Model> pass = schedule.pass(model);
  if (worker.first_thread()) {
    worker.announce(pass, schedule.head);
    schedule.started = microseconds(), schedule.took = 0;
  }
  start_stream(worker, pass);
  empty_mailboxes(worker, Mailboxes(model.shape(), model.instance.mailboxes, number + 1),
                  schedule.rows_to_empty[model.role]);
  for (int layer = 0; layer < model.shape().layers; ++layer) {
    pass.rows = opaque(pass.rows);
    mix(worker, pass, layer);
    feed_forward(worker, pass, layer);
  }
  if (model.shape().keeps_hidden || model.shape().fuses) keep_hidden_states(worker, pass);
  // A read of host memory is slow. Here it overlaps the wait for the last layer, and the head has time to spare.
  if (speaks(worker) && peek_host(worker.launch.yield) != kEmpty) worker.report(kYielded);
  if (schedule.head != kVote) project_head(worker, pass);
}

// Runs the planned pass, and calls sample(run) for each run that samples.
// Then, unless the pass has failed, advance(schedule) takes in the rows.
template <class Model, class Sample, class Advance>
MK_INLINE void run_and_sample(Worker& worker, const Model& model, Sample sample, Advance advance) {
  const Schedule& schedule = worker.schedule();
  run_pass(worker, model);
  if (!schedule.samples) vote(worker, Choice{});
  for (int index = 0; index < schedule.run_count && !worker.failing(); ++index)
    if (schedule.runs[index].samples) sample(schedule.runs[index]);
  if (worker.failing()) return;
  amend(worker, [&](Schedule& schedule) {
    advance(schedule);
    const bool warm = schedule.passes[model.role]++ > 0;
    schedule.rows_to_empty[model.role] = schedule.row_count;
    if (warm && schedule.took) schedule.experience.time(model.role, schedule.row_count, schedule.took);
  });
}

}  // namespace mk
