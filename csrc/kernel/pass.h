// One pass of the schedule's rows through a model. The platform's Worker and project() must be declared first.
#pragma once

#include "kernel/attention.h"
#include "kernel/projections.h"
#include "kernel/vote.h"

namespace mk {

// Each worker empties its share of what the model's previous pass wrote, for its next one.
MK_INLINE void empty_mailboxes(Worker& worker, const Mailboxes& boxes, int rows) {
  const int vectors = rows * boxes.row_words() / 4;
  const int share = ceil_div(vectors, worker.launch.workers), first = worker.index * share;
  worker.each(lesser(share, vectors - first), [&](int i) { store4(boxes.row(0) + 4 * (first + i), empty_words()); });
}

// Leaves the logits where the rows say. The caller must hold a vote, and then call close_pass().
template <class Model>
MK_LARGE void run_pass(Worker& worker, const Model& model) {
  Schedule& schedule = worker.schedule();
  const int number = schedule.passes[model.role];
  Pass<Model> pass{model, Mailboxes(model.shape(), model.instance.mailboxes, number), schedule.row_count};
  if (worker.first_thread()) {
    worker.announce(pass, schedule.with_head);
    schedule.started = microseconds();
  }
  embed(worker, pass);
  empty_mailboxes(worker, Mailboxes(model.shape(), model.instance.mailboxes, number + 1),
                  schedule.rows_to_empty[model.role]);
  for (int layer = 0; layer < model.shape().layers; ++layer) {
    pass.rows = opaque(pass.rows);
    project_qkv(worker, pass, layer);
    attend(worker, pass, layer);
    project_output(worker, pass, layer);
    feed_forward(worker, pass, layer);
  }
  // A read of host memory is slow. Here it overlaps the wait for the last layer, and the head has time to spare.
  if (speaks(worker) && peek_host(worker.launch.yield) != kEmpty) worker.report(kYielded);
  if (schedule.with_head) project_head(worker, pass);
}

// `microseconds` is from the pass's first vote, or 0 if it sampled nothing.
MK_INLINE void close_pass(Schedule& schedule, Role role, u32 microseconds) {
  const bool warm = schedule.passes[role]++ > 0;
  schedule.rows_to_empty[role] = schedule.row_count;
  if (warm && microseconds) schedule.experience.time(role, schedule.row_count, microseconds);
}

}  // namespace mk
