// The step loop: everything that one launch does. The platform's Worker and project() must be declared first.
#pragma once

#include "kernel/attention.h"
#include "kernel/projections.h"
#include "kernel/sampler.h"

namespace mk {

MK_INLINE void run_layers(Worker& worker, const Pass& pass) {
  for (int layer = 0; layer < worker.shape().layers; ++layer) {
    project_qkv(worker, pass, layer);
    attend(worker, pass, layer);
    project_output(worker, pass, layer);
    feed_forward(worker, pass, layer);
  }
}

// Each worker empties its share of what the previous pass wrote, for the next one.
MK_INLINE void empty_mailboxes(Worker& worker, const Mailboxes& boxes, int rows) {
  const int vectors = rows * boxes.row_words() / 4;
  const int share = ceil_div(vectors, worker.launch.workers), first = worker.index * share;
  worker.each(lesser(share, vectors - first), [&](int i) { store4(boxes.row(0) + 4 * (first + i), empty_words()); });
}

MK_INLINE bool stops(const Request& request, int token) {
  bool found = false;
  for (int i = 0; i < request.stop_count; ++i) found |= int(load_constant(request.stop_tokens + i)) == token;
  return found;
}

MK_INLINE void run_request(Worker& worker) {
  const Request& request = worker.launch.request;
  u32* const mailboxes = worker.launch.workspace.mailboxes;
  const bool speaks = worker.index == 0 && worker.first_thread();
  int position = request.start, token = 0, replied = 0, previous_rows = 0;
  u32 verdict = kFine;
  for (int number = 0; number < request.passes() && verdict == kFine; ++number) {
    const Pass pass{Mailboxes(worker.shape(), mailboxes, number), position, request.rows(number)};
    const bool with_head = number >= request.first_head_pass();
    embed(worker, pass, token);
    empty_mailboxes(worker, Mailboxes(worker.shape(), mailboxes, number + 1), previous_rows);
    run_layers(worker, pass);
    // A read of host memory is slow. Here it overlaps the wait for the last layer, and the head has time to spare.
    if (speaks && peek_host(request.cancel) != kEmpty) worker.report(kCancelled);
    const Choice choice = choose_token(worker, pass, with_head);
    verdict = choice.verdict;
    position += pass.rows, previous_rows = pass.rows;
    if (failed(verdict) || !with_head || request.logits) continue;

    token = choice.draw.rank.token;
    if (stops(request, token)) {
      verdict = kStopped;
      break;
    }
    if (speaks) post_host(request.reply + replied, token);
    ++replied;
    mark_seen(worker, token);
  }
  worker.watchdog.testify();
  if (speaks) post_host(request.reply + replied, kReplyEnd | verdict);
}

}  // namespace mk
