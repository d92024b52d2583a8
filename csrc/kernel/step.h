// The step loop: everything that one launch does. The platform's Worker and project() must be declared first.
#pragma once

#include "kernel/attention.h"
#include "kernel/logprobs.h"
#include "kernel/projections.h"
#include "kernel/sampler.h"

namespace mk {

MK_INLINE void run_layers(Worker& worker, Pass pass) {
  for (int layer = 0; layer < worker.shape().layers; ++layer) {
    pass.position = opaque(pass.position), pass.rows = opaque(pass.rows);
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

// Sends the host the token of a pass, unless it ends the reply. Returns the verdict.
MK_INLINE u32 reply_with(Worker& worker, int token, u32* reply) {
  if (stops(worker.launch.request, token)) return kStopped;
  if (worker.launch.sampling.logprobs >= 0) report_logprobs(worker, token, reply + 1);
  if (speaks(worker) && !failed(worker.verdict)) post_host(reply, token);
  count_occurrence(worker, token);
  return worker.verdict;
}

MK_INLINE void run_request(Worker& worker) {
  const Request& request = worker.launch.request;
  u32* const mailboxes = worker.launch.workspace.mailboxes;
  int position = request.start, token = -1, replied = 0;
  u32 verdict = kFine;
  for (int number = 0; number < request.passes() && verdict == kFine; ++number) {
    const Pass pass{Mailboxes(worker.shape(), mailboxes, number), position, request.rows(number)};
    embed(worker, pass, token);
    if (number > 0) empty_mailboxes(worker, Mailboxes(worker.shape(), mailboxes, number - 1), request.rows(number - 1));
    run_layers(worker, pass);
    // A read of host memory is slow. Here it overlaps the wait for the last layer, and the head has time to spare.
    if (speaks(worker) && peek_host(request.cancel) != kEmpty) worker.report(kCancelled);
    const bool with_head = number >= request.first_head_pass();
    const Choice choice = choose_token(worker, pass, with_head);
    position += pass.rows;
    verdict = choice.verdict;
    token = with_head && !request.logits && !failed(verdict) ? choice.draw.rank.token : -1;
    if (token < 0) continue;
    verdict = reply_with(worker, token, request.reply + replied);
    if (verdict > kStopped) replied += worker.launch.sampling.reply_words();
  }
  worker.watchdog.testify();
  if (speaks(worker)) post_host(request.reply + replied, kReplyEnd | verdict);
}

}  // namespace mk
