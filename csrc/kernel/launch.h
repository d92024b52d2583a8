// The one argument of the kernel. The host fills it in; monokernel/_core.pyi mirrors it.
#pragma once

#include "kernel/mailboxes.h"

namespace mk {

// The tiles of one matrix that a worker owns.
struct Span {
  int first;
  int count;
};

struct Weights {
  const Matrix* matrices;   // by place; attention's entry is unused
  const Span* plan;         // [worker][stage], up to kHead. kOutput and kDown are equal: the owner keeps the residual
  const u16* embedding;     // [vocabulary][stream_width]
  const float* gains;       // [2 * layers + 1][stream_width]: each norm in the order they run
  const float* head_gains;  // [layer][query, key][even, odd][head_width / 2], if Shape::qk_norm
  const u32* windowed;      // [layer], if Shape::window
};

// Memory that the workers share. The mailboxes, the ballots and both words are kEmpty at launch.
struct Workspace {
  u32* mailboxes;
  u32* ballots;   // [kBallotBoxes][worker][kBallotWords]
  u32* abort;     // set by the first wait that is given up
  u32* stalled;   // the earliest place at which one was
  float* scores;  // [outputs(kHead)]: the logits being sampled, after the penalty and the temperature
};

struct Sequence {
  u32* const* pages;   // KV pages for every position that the launch can reach
  const float* turns;  // RoPE: [position][cos, sin][head_width / 2]
  u8* seen;            // [outputs(kHead)]: whether each token occurs so far, if there is a repetition penalty
};

struct Sampling {
  u64 seed;
  float temperature;  // 0 is greedy
  int top_k;          // 0 is off
  float top_p;
  float log_min_p;
  float repetition_penalty;
  int choosable;  // ids from here on are padding
};

struct Request {
  const int* prompt;  // the tokens at positions `start` and on
  int prompt_length;
  int start;
  int max_tokens;
  int max_rows;
  const int* stop_tokens;
  int stop_count;
  float* logits;  // if set, receives [prompt_length][outputs(kHead)]; max_tokens is then 0

  // Host memory, kEmpty at launch. Anything else in `cancel` ends the launch after the current pass.
  const u32* cancel;
  u32* reply;  // [max_tokens + 1]: the tokens, then kReplyEnd | the verdict

  // The passes of a launch are known ahead, so that weights can be fetched for them. The odd rows go first.
  MK_INLINE int prompt_passes() const { return ceil_div(prompt_length, max_rows); }
  MK_INLINE int passes() const { return prompt_passes() + greater(max_tokens - 1, 0); }
  MK_INLINE int rows(int pass) const {
    return pass == 0 ? (prompt_length - 1) % max_rows + 1 : pass < prompt_passes() ? max_rows : 1;
  }
  MK_INLINE int first_head_pass() const { return logits ? 0 : prompt_passes() - 1; }
};

struct Launch {
  Shape shape;
  Weights weights;
  Workspace workspace;
  Sequence sequence;
  Sampling sampling;
  Request request;
  int workers;
  u32 timeout_us;  // for any one wait
};

// How a pass went. Where workers differ, the least verdict counts.
enum Verdict : u32 {
  kStalled = 0,
  kNotFinite = 2,  // plus the place that first produced a NaN or an infinity; the embedding is place -1
  kStopped = 1 << 30,
  kCancelled,
  kFine,
};
constexpr u32 kReplyEnd = 1u << 31;

MK_INLINE constexpr bool failed(u32 verdict) { return verdict < kStopped; }

// The rows of one pass: consecutive positions of one sequence.
struct Pass {
  Mailboxes boxes;
  int position;  // of row 0
  int rows;
};

}  // namespace mk
