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

// Memory for the workers. The first five are kEmpty at launch.
struct Workspace {
  u32* mailboxes;
  u32* partials;
  u32* ballots;    // [kBallotBoxes][worker][kBallotWords]
  u32* abort;      // set by the first wait that is given up
  u32* stalled;    // the earliest place at which one was
  float* scores;   // [2][outputs(kHead)]: the logits being sampled, after and before the penalties and temperature
  Quad* residual;  // [kMaxRows][stream_width / 4], for a worker with no closer place to keep its share
};

struct Sequence {
  u8* const* pages;    // KV pages for every position that the launch can reach
  const float* turns;  // RoPE: [position][cos, sin][head_width / 2]
};

constexpr u32 kInPrompt = 1u << 31;

struct Sampling {
  u64 seed;
  float temperature;  // 0 is greedy
  int top_k;          // 0 is off
  float top_p;
  float log_min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int choosable;        // ids from here on are padding
  int logprobs;         // how many of the likeliest tokens to report beside the chosen one; -1 reports nothing
  u32* occurrences;     // [outputs(kHead)]: the count in the reply, | kInPrompt. Null if there is no penalty
  const float* biases;  // [outputs(kHead)], or null

  // The token, then its log probability and the likeliest (token, log probability) pairs if they are wanted.
  MK_INLINE int reply_words() const { return logprobs < 0 ? 1 : 2 + 2 * logprobs; }
};

struct Request {
  const int* prompt;  // the tokens at positions `start` and on
  int start;
  // The passes of a launch are known ahead, so that weights can be fetched for them.
  int prompt_passes;
  int first_rows;
  int later_rows;
  int max_tokens;
  const int* stop_tokens;
  int stop_count;
  float* logits;  // if set, receives [prompt token][outputs(kHead)]; max_tokens is then 0

  // Host memory, kEmpty at launch. Anything else in `cancel` ends the launch after the current pass.
  const u32* cancel;
  u32* reply;  // Sampling::reply_words() for each token, then kReplyEnd | the verdict

  // The odd rows go first.
  MK_INLINE void divide_prompt(int length, int max_rows) {
    prompt_passes = ceil_div(length, max_rows), first_rows = (length - 1) % max_rows + 1, later_rows = max_rows;
  }
  MK_INLINE int passes() const { return prompt_passes + greater(max_tokens - 1, 0); }
  MK_INLINE int rows(int pass) const { return pass == 0 ? first_rows : pass < prompt_passes ? later_rows : 1; }
  MK_INLINE int first_head_pass() const { return logits ? 0 : prompt_passes - 1; }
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
