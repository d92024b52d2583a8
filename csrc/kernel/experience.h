// What launches learn about the price and the worth of a guess, and of the screen. It changes how fast tokens come, and
// never which.
#pragma once

#include "kernel/shape.h"

namespace mk {

// A drafter sorts its guesses into kinds, and the share of each kind that proves right is tracked.
constexpr int kNoGuess = -1;
constexpr int kLookupKinds = 16;               // by how well the context matches
constexpr int kMarginKinds = 8;                // the draft model's, by its lead over its second choice
constexpr int kModelKinds = 2 * kMarginKinds;  // those again, where lookup had the same guess

// The shares to start from are about those of SmolLM2-360M on chat, code and summaries, with the 135M as its draft.
MK_INLINE constexpr float lookup_prior(int kind) {
  return kind + 1 == kLookupKinds ? 0.97f : greater(0.03f, 0.067f * kind - 0.08f);
}
MK_INLINE constexpr float model_prior(int kind) {
  const float alone = lesser<float>(0.34f + 0.115f * (kind % kMarginKinds), 0.97f);
  return kind < kMarginKinds ? alone : 0.45f + 0.55f * alone;
}

MK_INLINE constexpr void move_towards(float& share, bool right, float rate) { share += rate * (right - share); }

// It is carried from launch to launch, and every worker keeps an equal copy.
class Experience {
 public:
  Experience() = default;

  // Costs are in passes of one row through the target. Unless `timed`, they stay as they are given.
  Experience(float row_cost, float draft_cost, bool timed) : rescored_(0), timed_(timed) {
    for (int i = 0; i < kMaxRows; ++i) costs_[i] = 1 + i * row_cost, costs_[kMaxRows + i] = draft_cost * costs_[i];
    trust_model(), start_launch();
  }

  MK_INLINE float cost(Role role, int rows) const { return costs_[role * kMaxRows + rows - 1]; }

  // A pass is compared only with the latest ones, so a machine or a context that slows down misleads nothing.
  MK_INLINE void time(Role role, int rows, u32 microseconds) {
    const Sample now{role * kMaxRows + rows - 1, microseconds}, same = latest_[role], target = latest_[kTarget];
    if (timed_ && same.microseconds && same.kind != now.kind) {
      const float step = correction(now, same);
      rescale(same.kind, 1 / step), rescale(now.kind, step);
    }
    if (timed_ && role == kDraft && target.microseconds) {
      const float step = correction(now, target);
      for (int i = kMaxRows; i < 2 * kMaxRows; ++i) costs_[i] *= step;
    }
    if (costs_[0] < 0.5f || costs_[0] > 2) renormalise();
    latest_[role] = now;
    if (role == kTarget && idle_passes_ > 0) latest_[kDraft].microseconds = 0;
    spent_ += costs_[now.kind];
    if (role == kTarget) spent_ *= kPaceDecay, tokens_ *= kPaceDecay;
    idle_passes_ = role == kDraft ? 0 : idle_passes_ + 1;
    if (idle_passes_ == kPatience) trust_model();
  }
  MK_INLINE void count_token() { ++tokens_; }
  MK_INLINE void start_launch() { latest_[kTarget] = latest_[kDraft] = {}, spent_ = 8 * costs_[0], tokens_ = 8; }

  // What a token has cost of late, drafting included.
  MK_INLINE float pace() const { return spent_ / tokens_; }

  // How often the draft model is right: at all, and in one kind of guess.
  MK_INLINE float agreement() const { return agreement_; }
  MK_INLINE float chance(int model_kind) const { return chances_[model_kind]; }

  MK_INLINE void score(int model_kind, bool right) {
    trials_ = lesser(trials_ + 1, kLongestMemory);
    move_towards(agreement_, right, 1.f / trials_);
    move_towards(chances_[model_kind], right, 1.f / 32);
  }

  // A screen that leaves much of the head to be read rests until that is forgotten.
  MK_INLINE void count_rescoring(float share_of_head) { rescored_ += share_of_head; }
  MK_INLINE void forget_rescoring() { rescored_ *= kPaceDecay; }
  MK_INLINE bool screen_pays() const { return rescored_ < kMostRescored / (1 - kPaceDecay); }

 private:
  static constexpr float kMostRescored = 0.03f;  // of the head, on average over all passes
  static constexpr float kTimingRate = 0.1f;
  static constexpr float kPaceDecay = 0.97f;
  static constexpr int kLongestMemory = 256;
  // A draft model that was given up gets a new trial after this many passes, which the trial slows by under 1%.
  static constexpr int kPatience = 4096;

  struct Sample {
    int kind;  // an index of costs_
    u32 microseconds;
  };

  // A small step from the ratio that was expected towards the one that was seen.
  MK_INLINE float correction(Sample now, Sample before) const {
    const float surprise = now.microseconds * costs_[before.kind] / (before.microseconds * costs_[now.kind]);
    return 1 + kTimingRate * (greater(0.7f, lesser(surprise, 1.3f)) - 1);
  }

  // More rows never cost less, which also corrects the numbers of rows that look too dear to be tried.
  MK_INLINE void rescale(int kind, float factor) {
    const float cost = costs_[kind] *= factor;
    for (int first = kind / kMaxRows * kMaxRows, i = first; i < first + kMaxRows; ++i)
      costs_[i] = i < kind ? lesser(costs_[i], cost) : greater(costs_[i], cost);
  }

  // Only ratios matter, so nothing else would keep the costs from wandering out of float32's range.
  MK_INLINE void renormalise() {
    const float factor = 1 / costs_[0];
    for (float& cost : costs_) cost *= factor;
    spent_ *= factor;
  }

  MK_INLINE void trust_model() {
    agreement_ = 0.75f, trials_ = 6, idle_passes_ = 0;
    MK_KEEP_LOOP
    for (int kind = 0; kind < kModelKinds; ++kind) chances_[kind] = model_prior(kind);
  }

  float costs_[kRoles * kMaxRows];
  float chances_[kModelKinds];
  float agreement_;
  float spent_;
  float tokens_;
  float rescored_;
  int trials_;
  int idle_passes_;
  bool timed_;
  Sample latest_[kRoles];
};

}  // namespace mk
