// The sampler, exact and with no sort.
//
// Sampling is the argmax of score + Gumbel noise. Top-k, top-p and min-p each keep the tokens down to some rank, so
// the winner among all tokens is tested. If it is not kept, neither is anything below it, and the draw is repeated
// with the same noise among the tokens above it. The first winner that passes is the winner among the kept tokens.
#pragma once

#include "kernel/noise.h"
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
  float runner_up = -kLargestFloat;

  MK_INLINE void merge(const Draw& other) {
    runner_up = greater(greater(runner_up, other.runner_up), lesser(noisy, other.noisy));
    if (other.noisy > noisy || (other.noisy == noisy && other.rank.token < rank.token))
      noisy = other.noisy, rank = other.rank;
  }

  // Enters four consecutive tokens. A score of minus infinity cannot win.
  MK_INLINE void enter(const Sampling& sampling, int position, int first_token, Quad scores) {
    const bool greedy = sampling.temperature == 0;
    if (greatest(scores) + (greedy ? 0.f : kLargestGumbel) < runner_up) return;
    const Words bits = greedy ? Words{} : noise_bits(sampling.seed, position, first_token);
    MK_UNROLL
    for (int i = 0; i < 4; ++i)
      if (greedy || scores[i] + gumbel_bound(bits[i]) >= runner_up)
        merge({greedy ? scores[i] : scores[i] + gumbel(bits[i]), {scores[i], first_token + i}});
  }
};

// What a pass votes on.
struct Choice {
  Draw draw;
  Rank peak;
  u32 microseconds = 0;  // see timed_vote()
  u32 verdict = kFine;

  MK_INLINE void merge(const Choice& other) {
    draw.merge(other.draw);
    if (other.peak.above(peak)) peak = other.peak;
    microseconds = greater(microseconds, other.microseconds);
    verdict = lesser(verdict, other.verdict);
  }
};

// What lies above a winner, and the next winner if this one fails.
struct Challenge {
  Draw draw;
  int larger = 0;
  float mass_above = 0;
  float mass = 0;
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

MK_INLINE Quad penalised(const Sampling& sampling, int token, Quad scores) {
  const Words occurrences = peek4(sampling.occurrences + token);
  if (!largest(occurrences)) return scores;
  return quad_of([&](int i) {
    const u32 count = occurrences[i] & ~kInPrompt;
    float score = scores[i];
    if (occurrences[i]) score = score < 0 ? score * sampling.repetition_penalty : score / sampling.repetition_penalty;
    return count ? score - madd(float(count), sampling.frequency_penalty, sampling.presence_penalty) : score;
  });
}

// In transformers' order: the bias, the penalties, then the temperature.
MK_INLINE Quad scored(const Sampling& sampling, int token, Quad logits) {
  if (sampling.biases) logits = logits + load_quad(sampling.biases + token);
  if (sampling.occurrences) logits = penalised(sampling, token, logits);
  if (sampling.temperature > 0) logits = quad_of([&](int i) { return logits[i] / sampling.temperature; });
  // Adding zero leaves one kind of zero, so that the bits of scores order as their values do.
  return quad_of([&](int i) { return greater(-kLargestFloat, lesser(kLargestFloat, logits[i])) + 0.f; });
}

// One row's logits, as a worker sees them.
struct Logits {
  const Sampling& sampling;
  const float* values;
  Span span;  // the worker's share
  int choosable;
  int position;
  const u32* allowed = nullptr;  // a bit for each token, in host memory

  // Calls visit(first token, four values) over the worker's share of `array`.
  template <class Visit>
  MK_INLINE void scan(Worker& worker, const float* array, Visit visit) const {
    worker.each(span.count * kTileOutputs / 4, [&](int quad) {
      const int token = span.first * kTileOutputs + 4 * quad;
      visit(token, written_quad(array + token));
    });
  }

  MK_INLINE Quad without_padding(int token, Quad four) const {
    return quad_of([&](int i) { return token + i < choosable ? four[i] : minus_infinity(); });
  }
  MK_INLINE Quad scores(int token, Quad four) const { return without_padding(token, scored(sampling, token, four)); }
};

MK_INLINE Quad masked(const Logits& logits, int token, Quad scores) {
  const u32 bits =
      logits.allowed && token < logits.choosable ? peek_host(logits.allowed + token / 32) >> token % 32 : ~0u;
  return quad_of([&](int i) { return bits >> i & 1 ? scores[i] : minus_infinity(); });
}

MK_INLINE Logits logits_of(Worker& worker, const auto& model, int row) {
  const Run& run = worker.schedule().run_of(row);
  const Sampling& sampling = worker.launch.requests[run.request].sampling;
  Span span = model.span(kHead);
  span.first += model.shape().first_logit(rank(worker)) / kTileOutputs;
  if (rank(worker) >= model.shape().head_ranks()) span.count = 0;
  return {sampling, worker.schedule().rows[row].logits, span, lesser(sampling.choosable, model.shape().vocabulary),
          run.position(row)};
}

// A threshold that exactly the top-k scores reach, with any that tie with the last of them.
MK_INLINE float top_k_threshold(Worker& worker, const Logits& logits, float peak) {
  const int k = logits.sampling.top_k;
  u32 low = ordinal(-kLargestFloat), high = ordinal(peak) + 1;  // k or more reach `low`; fewer reach `high`
  for (bool exact = false, first = true; !exact && high - low > 1; first = false) {
    const u32 start = low, width = high - low;
    // The first round tries 16, 8, ... 1/4 below the peak, where the answer nearly always is. Later ones split evenly.
    const auto threshold = [&](int i) {
      if (first) return ordinal(peak - float(1 << Census::kThresholds - 1 - i) / 4);
      return start + u32(u64(width) * (i + 1) / (Census::kThresholds + 1));
    };
    Census census;
    worker.mark(kSampling);
    logits.scan(worker, worker.launch.workspace.scores, [&](int, Quad scores) {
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
MK_INLINE void filter(Worker& worker, const Logits& logits, Choice& choice) {
  const Sampling& sampling = logits.sampling;
  const Rank peak = choice.peak;
  if (choice.draw.rank.token == peak.token) return;
  // Top-p measures mass within the top k. Alone, top-k needs only the count above the winner.
  const bool weighs = sampling.top_p < 1;
  const float top_k_floor = sampling.top_k && weighs ? top_k_threshold(worker, logits, peak.score) : -kLargestFloat;
  const float floor = greater(top_k_floor, peak.score + sampling.log_min_p);
  do {
    const Rank winner = choice.draw.rank;
    Challenge challenge;
    worker.mark(kSampling);
    logits.scan(worker, worker.launch.workspace.scores, [&](int token, Quad scores) {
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
      challenge.draw.enter(sampling, logits.position, token, rivals);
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

// A vote that also tells every worker how long the pass has taken, by one worker's clock.
template <class Ballot>
MK_INLINE Ballot timed_vote(Worker& worker, Ballot mine) {
  Schedule& schedule = worker.schedule();
  if (speaks(worker)) mine.microseconds = lesser(microseconds() - schedule.started, kEmpty - 1);
  const Ballot counted = vote(worker, mine);
  if (worker.first_thread() && !schedule.took) schedule.took = counted.microseconds;
  return counted;
}

// Votes on the token that follows a row. It means nothing if the worker is then failing().
MK_LARGE Choice sample(Worker& worker, const Logits& logits) {
  const Sampling& sampling = logits.sampling;
  Choice choice;
  worker.mark(kSampling);
  logits.scan(worker, logits.values, [&](int token, Quad four) {
    const Quad scores = masked(logits, token, logits.scores(token, four));
    choice.draw.enter(sampling, logits.position, token, scores);
    if (!sampling.filters()) return;
    store4(worker.launch.workspace.scores + token, bit_cast<Words>(scores));
    MK_UNROLL
    for (int i = 0; i < 4; ++i)
      if (const Rank rank{scores[i], token + i}; rank.above(choice.peak)) choice.peak = rank;
  });
  choice = timed_vote(worker, choice);
  if (!failed(choice.verdict) && sampling.filters()) filter(worker, logits, choice);
  return choice;
}

// One thread of each worker calls this. The owner of a token's logit raises its count, and is the next to read it.
MK_INLINE void count_occurrence(const Logits& logits, int token) {
  u32* occurrences = logits.sampling.occurrences;
  if (occurrences && u32(token / kTileOutputs - logits.span.first) < u32(logits.span.count))
    post(occurrences + token, peek(occurrences + token) + 1);
}

}  // namespace mk
