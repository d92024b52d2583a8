// The model's own log probabilities, before any bias, penalty, temperature or filter.
#pragma once

#include "kernel/sampler.h"

namespace mk {

// The likeliest token after a given one, with the softmax's denominator and the chosen token's logit.
struct Survey {
  Draw next;
  float peak = -kLargestFloat;
  float mass = 0;
  float chosen = -kLargestFloat;
  u32 verdict = kFine;

  MK_INLINE void add_mass(float other_peak, float other_mass) {
    const float top = greater(peak, other_peak);
    mass = mass * exponential(peak - top) + other_mass * exponential(other_peak - top);
    peak = top;
  }

  MK_INLINE void merge(const Survey& other) {
    next.merge(other.next);
    add_mass(other.peak, other.mass);
    chosen = greater(chosen, other.chosen);
    verdict = lesser(verdict, other.verdict);
  }
};

// One vote for each token reported. Writes the words that follow the token in the reply.
MK_INLINE void report_logprobs(Worker& worker, const Logits& row, int chosen, u32* reply) {
  const int wanted = row.sampling.logprobs;
  Rank last{kLargestFloat, -1};
  float peak = 0, log_mass = 0;
  for (int place = 0; place < greater(wanted, 1); ++place) {
    Survey survey;
    worker.mark(kSampling);
    row.scan(worker, row.values, [&](int token, Quad four) {
      const Quad logits = row.without_padding(token, four);
      MK_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (logits[i] < last.score || (logits[i] == last.score && token + i > last.token))
          survey.next.merge({logits[i], {logits[i], token + i}});
        if (token + i == chosen) survey.chosen = logits[i];
      }
      if (place > 0) return;
      const float top = greater(survey.peak, greatest(logits));
      survey.add_mass(top, total(quad_of([&](int i) { return exponential(logits[i] - top); })));
    });
    survey = vote(worker, survey);
    if (failed(survey.verdict)) break;
    last = survey.next.rank;
    if (place == 0) peak = survey.peak, log_mass = logarithm(survey.mass);
    if (!speaks(worker)) continue;
    if (place == 0) post_host(reply, postable(survey.chosen - peak - log_mass));
    if (place < wanted) {
      post_host(reply + 1 + 2 * place, last.token);
      post_host(reply + 2 + 2 * place, postable(last.score - peak - log_mass));
    }
  }
}

}  // namespace mk
