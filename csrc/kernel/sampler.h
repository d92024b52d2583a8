// The LM head and the sampler, exact and with no sort.
//
// Sampling is the argmax of score + Gumbel noise. Top-k, top-p and min-p each keep the tokens down to some rank, so
// the winner among all tokens is tested. If it is not kept, neither is anything below it, and the draw is repeated
// with the same noise among the tokens above it. The first winner that passes is the winner among the kept tokens.
#pragma once

#include "kernel/noise.h"
#include "kernel/projections.h"
#include "kernel/vote.h"

namespace mk {

constexpr int kNoToken = 0x7fffffff;

// The order in which top-p takes tokens. Of equal scores it takes the higher id first, as transformers does.
struct Rank {
  float score = -kLargestFloat;
  int token = 0;

  MK_INLINE bool above(Rank other) const {
    return score > other.score || (score == other.score && token > other.token);
  }
};

// The leader of a draw. A tie goes to the lower id, as in torch.argmax.
struct Draw {
  float noisy = -kLargestFloat;
  Rank rank{-kLargestFloat, kNoToken};

  MK_INLINE void merge(const Draw& other) {
    if (other.noisy > noisy || (other.noisy == noisy && other.rank.token < rank.token)) *this = other;
  }

  // Enters four consecutive tokens. A score of minus infinity cannot win.
  MK_INLINE void enter(const Sampling& sampling, int position, int first_token, Quad scores) {
    const bool greedy = sampling.temperature == 0;
    const float best = greater(greater(scores[0], scores[1]), greater(scores[2], scores[3]));
    if (best + (greedy ? 0.f : kLargestGumbel) < noisy) return;
    const Words bits = greedy ? Words{} : noise_bits(sampling.seed, position, first_token);
    MK_UNROLL
    for (int i = 0; i < 4; ++i)
      if (greedy || scores[i] + gumbel_bound(bits[i]) >= noisy)
        merge({greedy ? scores[i] : scores[i] + gumbel(bits[i]), {scores[i], first_token + i}});
  }
};

// What a pass votes on.
struct Choice {
  Draw draw;
  Rank peak;
  u32 unused[2] = {};
  u32 verdict = kFine;

  MK_INLINE void merge(const Choice& other) {
    draw.merge(other.draw);
    if (other.peak.above(peak)) peak = other.peak;
    verdict = lesser(verdict, other.verdict);
  }
};

// What lies above a winner, and the next winner if this one fails.
struct Challenge {
  Draw draw;
  int larger = 0;
  float mass_above = 0;
  float mass = 0;
  u32 unused = 0;
  u32 verdict = kFine;

  MK_INLINE void merge(const Challenge& other) {
    draw.merge(other.draw);
    larger += other.larger, mass_above += other.mass_above, mass += other.mass;
    verdict = lesser(verdict, other.verdict);
  }
};

// How many scores reach each of several thresholds.
struct Census {
  static constexpr int kThresholds = kBallotWords - 1;
  int counts[kThresholds] = {};
  u32 verdict = kFine;

  MK_INLINE void merge(const Census& other) {
    MK_UNROLL
    for (int i = 0; i < kThresholds; ++i) counts[i] += other.counts[i];
    verdict = lesser(verdict, other.verdict);
  }
};

MK_INLINE bool filters(const Sampling& sampling) {
  return sampling.temperature > 0 && (sampling.top_k || sampling.top_p < 1 || is_finite(sampling.log_min_p));
}

// Scores the last row's logits, in transformers' order: the bias, the penalties, then the temperature.
struct HeadSink {
  static constexpr bool kSumsTiles = false;
  Worker& worker;
  const Pass& pass;
  Choice& choice;

  MK_INLINE int prepare(int) const { return 0; }

  MK_INLINE Quad adjust(int output, Quad scores) const {
    const Sampling& sampling = worker.launch.sampling;
    if (sampling.biases) scores = scores + load_quad(sampling.biases + output);
    if (!sampling.occurrences) return scores;
    const Words occurrences = load_written4(sampling.occurrences + output);
    if (!largest(occurrences)) return scores;
    return quad_of([&](int i) {
      const u32 count = occurrences[i] & ~kInPrompt;
      float score = scores[i];
      if (occurrences[i]) score = score < 0 ? score * sampling.repetition_penalty : score / sampling.repetition_penalty;
      return count ? score - madd(float(count), sampling.frequency_penalty, sampling.presence_penalty) : score;
    });
  }

  MK_INLINE void take(int row, int output, Quad logits, int) const {
    const Launch& launch = worker.launch;
    const Sampling& sampling = launch.sampling;
    const int outputs = worker.shape().outputs(kHead);
    if (!is_finite(total(logits))) worker.report(kNotFinite + worker.watchdog.place());
    if (launch.request.logits) {
      const u64 index = pass.position + row - launch.request.start;
      store4(launch.request.logits + index * outputs + output, bit_cast<Words>(logits));
      return;
    }
    if (row != pass.rows - 1) return;
    const auto without_padding = [&](Quad values) {
      return quad_of([&](int i) { return output + i < sampling.choosable ? values[i] : minus_infinity(); });
    };
    if (sampling.logprobs >= 0)
      store4(launch.workspace.scores + outputs + output, bit_cast<Words>(without_padding(logits)));
    const Quad adjusted = adjust(output, logits);
    const Quad scores = without_padding(quad_of([&](int i) {
      const float score = sampling.temperature > 0 ? adjusted[i] / sampling.temperature : adjusted[i];
      // Adding zero leaves one kind of zero, so that the bits of scores order as their values do.
      return greater(-kLargestFloat, lesser(kLargestFloat, score)) + 0.f;
    }));
    choice.draw.enter(sampling, pass.position + row, output, scores);
    if (!filters(sampling)) return;
    store4(launch.workspace.scores + output, bit_cast<Words>(scores));
    MK_UNROLL
    for (int i = 0; i < 4; ++i)
      if (const Rank rank{scores[i], output + i}; rank.above(choice.peak)) choice.peak = rank;
  }
};

// Calls visit(first token, four values) over the worker's own share of the scores, or of the raw logits.
template <class Visit>
MK_INLINE void scan(Worker& worker, bool raw, Visit visit) {
  const Span span = worker.span(kHead);
  const float* values = worker.launch.workspace.scores + raw * worker.shape().outputs(kHead);
  worker.each(span.count * kTileOutputs / 4, [&](int quad) {
    const int token = span.first * kTileOutputs + 4 * quad;
    visit(token, bit_cast<Quad>(load_written4(values + token)));
  });
}

// An integer that orders as the float does, and back.
MK_INLINE u32 ordinal(float x) { return bit_cast<u32>(x) ^ (x < 0 ? ~0u : 1u << 31); }
MK_INLINE float from_ordinal(u32 n) { return bit_cast<float>(n ^ (n >> 31 ? 1u << 31 : ~0u)); }

// A threshold that exactly the top-k scores reach, with any that tie with the last of them.
MK_INLINE float top_k_threshold(Worker& worker, float peak) {
  const int k = worker.launch.sampling.top_k;
  u32 low = ordinal(-kLargestFloat), high = ordinal(peak) + 1;  // k or more reach `low`; fewer reach `high`
  for (bool exact = false, first = true; !exact && high - low > 1; first = false) {
    const u32 start = low, width = high - low;
    // The first round tries 16, 8, ... 1/4 below the peak, where the answer nearly always is. Later ones split evenly.
    const auto threshold = [&](int i) {
      if (first) return ordinal(peak - float(1 << Census::kThresholds - 1 - i) / 4);
      return start + u32(u64(width) * (i + 1) / (Census::kThresholds + 1));
    };
    Census census;
    scan(worker, false, [&](int, Quad scores) {
      MK_UNROLL
      for (int i = 0; i < Census::kThresholds; ++i) {
        const float level = from_ordinal(threshold(i));
        census.counts[i] += (scores[0] >= level) + (scores[1] >= level) + (scores[2] >= level) + (scores[3] >= level);
      }
    });
    census = vote(worker, census);
    if (failed(census.verdict)) break;
    MK_UNROLL
    for (int i = 0; i < Census::kThresholds; ++i) {
      if (census.counts[i] >= k) low = threshold(i), exact = census.counts[i] == k;
      if (census.counts[i] < k) high = lesser(high, threshold(i));
    }
  }
  return from_ordinal(low);
}

// Replaces the winner until one is kept by every filter. The peak always is.
MK_INLINE void filter(Worker& worker, Choice& choice, int position) {
  const Sampling& sampling = worker.launch.sampling;
  const Rank peak = choice.peak;
  if (choice.draw.rank.token == peak.token) return;
  // Top-p measures mass within the top k. Alone, top-k needs only the count above the winner.
  const bool weighs = sampling.top_p < 1;
  const float top_k_floor = sampling.top_k && weighs ? top_k_threshold(worker, peak.score) : -kLargestFloat;
  const float floor = greater(top_k_floor, peak.score + sampling.log_min_p);
  do {
    const Rank winner = choice.draw.rank;
    Challenge challenge;
    scan(worker, false, [&](int token, Quad scores) {
      const Quad rivals = quad_of([&](int i) {
        const bool above = Rank{scores[i], token + i}.above(winner);
        challenge.larger += scores[i] > winner.score;
        if (weighs && scores[i] >= top_k_floor) {
          const float mass = exponential(scores[i] - peak.score);
          challenge.mass += mass;
          if (above) challenge.mass_above += mass;
        }
        return above && scores[i] >= floor ? scores[i] : minus_infinity();
      });
      challenge.draw.enter(sampling, position, token, rivals);
    });
    challenge = vote(worker, challenge);
    choice.verdict = challenge.verdict;
    if (failed(choice.verdict)) return;
    if (winner.score >= floor && (!sampling.top_k || challenge.larger < sampling.top_k) &&
        (!weighs || challenge.mass_above < sampling.top_p * challenge.mass))
      return;
    choice.draw = challenge.draw;
  } while (choice.draw.rank.token != peak.token);
}

// The LM head, and the vote on the token after the last row. The token means nothing if the verdict is a failure.
MK_INLINE Choice choose_token(Worker& worker, const Pass& pass, bool with_head) {
  Choice choice;
  if (with_head) project<kHead>(worker, pass, 0, HeadSink{worker, pass, choice});
  choice = vote(worker, choice);
  if (with_head && !failed(choice.verdict) && filters(worker.launch.sampling))
    filter(worker, choice, pass.position + pass.rows - 1);
  return choice;
}

// Only a token's owner reads its count, so only the owner raises it.
MK_INLINE void count_occurrence(Worker& worker, int token) {
  u32* occurrences = worker.launch.sampling.occurrences;
  const Span span = worker.span(kHead);
  if (!occurrences) return;
  if (worker.first_thread() && u32(token / kTileOutputs - span.first) < u32(span.count))
    post(occurrences + token, load_written(occurrences + token) + 1);
  worker.synchronize();
}

}  // namespace mk
