// Attention's two products on the matrix units. Each warp reads blocks of the cache straight into registers.
//
// Lane 4g + t gets query g's scores for positions 2t, 2t + 1, 2t + 8 and 2t + 9. As weights, those are its B operand
// of the second product as they are, whose A operand is the transposed values.
#pragma once

#include "platform/nvidia/worker.h"

namespace mk {

constexpr int kReaders = kWarps;

// The fewest queries in a task take one handover to merge.
MK_INLINE constexpr int least_queries_shift(const Shape& shape) { return kBatchOutputs / shape.cache_width() / 2; }

// As an A operand, a piece's first two words are rows 0 to 7, and its last two are rows 8 to 15. So it serves two
// steps as it is, and each step keeps one half of its result.
MK_INLINE Words arrange_query(Words piece) { return {{piece[0], piece[2], piece[1], piece[3]}}; }

template <Role kRole>
class Reader {
  static constexpr int kWidth = model_shape(kRole).cache_width();
  static constexpr int kLoads = kWidth / 16;  // pieces that a lane holds of a block's keys, and of its values
  static constexpr int kPieceBytes = 8 * model_shape(kRole).cache_element_bytes();
  // Registers hold the sums, and this many pieces of a block's keys or values at a time.
  static constexpr int kHeld = kWidth <= 128 ? kLoads : 4;
  // So many of the values are loaded before the keys have been used.
  static constexpr int kEarlyValues = kWidth <= 128 ? 4 : 0;
  static constexpr int kMergedAtOnce = kBatchOutputs / kWidth;

 public:
  static constexpr int kScores = 4;

  float scores[1][kScores] = {};
  float peak[1] = {-kLargestFloat};
  float mass[1] = {};
  float keep[1] = {};

  MK_INLINE Reader(Worker& worker, const Model<kRole>&, const Extent& extent, int queries)
      : worker_(worker), extent_(extent), queries_(queries), staging_{worker.outbox().staged, kWidth / 8} {
    // A history that L2 cannot keep must not push the mailboxes out of it.
    constexpr u64 kPositionBytes = model_shape(kRole).page_bytes() / kPagePositions;
    const bool fits = extent.end < int(tuning().l2_bytes / 2 / kPositionBytes);
    policy_ = fits ? evict_normal_policy() : evict_first_policy();
  }

  MK_INLINE int index() const { return worker_.warp(); }
  MK_INLINE constexpr int queries() const { return 1; }
  MK_INLINE int query(int) const { return g(); }
  MK_INLINE int offset(int score) const { return 2 * t() + score % 2 + score / 2 * 8; }
  MK_INLINE float greatest(float own) const {
    own = greater(own, shuffle_xor(own, 1));
    return greater(own, shuffle_xor(own, 2));
  }

  MK_INLINE const Staging& staging() const { return staging_; }
  MK_INLINE void start() { worker_.hand_over(); }

  MK_INLINE void prefetch(const u8* block) const {
    constexpr int kBytes = model_shape(kRole).block_bytes();
    if (!block) return;
    if constexpr (tuning().bulk_copies) {
      if (worker_.lane() == 0) prefetch_bulk(block, kBytes, policy_);
    } else {
      MK_UNROLL
      for (int at = 0; at < kBytes; at += 64 * kLanes) prefetch_line(block + at + 64 * worker_.lane());
    }
  }

  MK_INLINE void fetch(const u8* block, int position, const u8* next) {
    from_ = opaque(block + worker_.lane() * kPieceBytes);
    load<false>(keys_, 0, kHeld, position);
    load<true>(values_, 0, kEarlyValues, position);
    prefetch(next);
  }

  MK_INLINE void score(int position) {
    Quad sums[2][2] = {};
    MK_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (i % kHeld == 0) take<false>(keys_, i, position);
      const Words query = staging_.query(g())[piece<false>(i)], key = piece_to_bf16(model_shape(kRole), keys_[i]);
      mma(sums[i % 2][0], query, key[0], key[1]);
      mma(sums[i % 2][1], query, key[2], key[3]);
    }
    load<true>(values_, kEarlyValues, kHeld, position);
    MK_UNROLL
    for (int j = 0; j < kScores; ++j) scores[0][j] = sums[j / 2][0][j % 2] + sums[j / 2][1][2 + j % 2];
  }

  MK_INLINE void add(int position) {
    take<true>(values_, 0, position);
    const u32 b0 = to_bf16(scores[0][0], scores[0][1]), b1 = to_bf16(scores[0][2], scores[0][3]);
    // The sums of lane 4g + t are those of queries 2t and 2t + 1.
    const float first = shuffle(keep[0], 8 * t()), second = shuffle(keep[0], 8 * t() + 4);
    MK_UNROLL
    for (int group = 0; group < kLoads / 4; ++group) {
      if (group > 0 && 4 * group % kHeld == 0) take<true>(values_, 4 * group, position);
      Words at[4];
      MK_UNROLL
      for (int i = 0; i < 4; ++i) at[i] = piece_to_bf16(model_shape(kRole), values_[4 * group + i]);
      MK_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const Words a = {
            {permute_bytes(at[0][pair], at[1][pair], 0x5410), permute_bytes(at[0][pair], at[1][pair], 0x7632),
             permute_bytes(at[2][pair], at[3][pair], 0x5410), permute_bytes(at[2][pair], at[3][pair], 0x7632)}};
        Quad& sum = sums_[4 * group + pair];
        sum = sum * Quad{{first, second, first, second}};
        mma(sum, a, b0, b1);
      }
    }
  }

  // Merges the warps' sums, and calls publish(query, quad, partial) once for each quad of each query.
  template <class Publish>
  MK_INLINE void merge(Publish publish) {
    const float whole_mass = lane_sum<4>(mass[0]);
    MK_KEEP_LOOP
    for (int first = 0; first < queries_; first += kMergedAtOnce) {
      Handover& outbox = worker_.outbox();
      if (const u32 place = g() - first; place < kMergedAtOnce && t() == 0)
        outbox.scalars[index()][2 * place] = peak[0], outbox.scalars[index()][2 * place + 1] = whole_mass;
      // With one query at a time the side follows from it. Both sides' quads would be made ahead of the loop, and
      // spill.
      MK_UNROLL
      for (int turn = 0; turn < lesser(kMergedAtOnce, 2); ++turn) {
        const int side = kMergedAtOnce == 1 ? first % 2 : turn;
        const auto own = [&](int i, int half) { return side ? sums_[i][2 * half + 1] : sums_[i][2 * half]; };
        const u32 place = 2 * t() + side - first;
        if (place >= kMergedAtOnce) continue;
        Quad* to = outbox.sums[index()] + place * (kWidth / 4) + 2 * g();
        MK_UNROLL
        for (int i = 0; i < kLoads; i += 2)
          to[i / 4 * 16 + i / 2 % 2] = {{own(i, 0), own(i, 1), own(i + 1, 0), own(i + 1, 1)}};
      }

      const Handover& warps = worker_.hand_over();
      const int place = u32(worker_.thread()) / (kWidth / 4), quad = u32(worker_.thread()) % (kWidth / 4);
      if (place >= lesser(kMergedAtOnce, queries_ - first) || quad >= model_shape(kRole).head_width() / 4) continue;
      float peaks[kWarps];
      MK_UNROLL
      for (int w = 0; w < kWarps; ++w) peaks[w] = warps.scalars[w][2 * place];
      Partial whole;
      whole.peak = fold<kWarps>(peaks, [](float a, float b) { return greater(a, b); });
      MK_UNROLL
      for (int w = 0; w < kWarps; ++w) {
        const float weight = exponential(peaks[w] - whole.peak);
        whole.sum = madd(warps.sums[w][worker_.thread()], all(weight), whole.sum);
        whole.mass = madd(warps.scalars[w][2 * place + 1], weight, whole.mass);
      }
      publish(first + place, quad, whole);
    }
  }

 private:
  MK_INLINE int g() const { return u32(worker_.lane()) / 4; }
  MK_INLINE int t() const { return u32(worker_.lane()) % 4; }

  // What the lane's load number i holds. This is the inverse of nvidia::piece_position().
  template <bool kValues>
  MK_INLINE int position_in_block(int i) const {
    return kValues ? offset(i % 4) : g() + i % 2 * 8;
  }
  template <bool kValues>
  MK_INLINE int piece(int i) const {
    return kValues ? i / 4 * 8 + first_value_ : i / 2 * 4 + first_key_;
  }

  // What is not cached reads as zeros: stale memory may hold a NaN, and 0 x NaN is NaN.
  template <bool kValues>
  MK_INLINE void load(Words (&to)[kLoads], int first, int end, int position) const {
    MK_UNROLL
    for (int i = first; i < end; ++i) {
      const u8* from = from_ + kValues * model_shape(kRole).block_bytes() / 2 + i * kLanes * kPieceBytes;
      to[i] = extent_.cached(position + position_in_block<kValues>(i)) ? load_piece(model_shape(kRole), from, policy_)
                                                                       : Words{};
    }
  }

  // Completes the next few pieces with this pass's entries. The first ones have been loaded already.
  template <bool kValues>
  MK_INLINE void take(Words (&pieces)[kLoads], int first, int position) const {
    if (first > 0) load<kValues>(pieces, first, first + kHeld, position);
    if (position + kBlockPositions <= extent_.fresh) return;
    MK_UNROLL
    for (int i = first; i < first + kHeld; ++i) {
      const int own = position + position_in_block<kValues>(i);
      if (extent_.staged(own)) pieces[i] = staging_.entry(kValues, own - extent_.fresh)[piece<kValues>(i)];
    }
  }

  Worker& worker_;
  Extent extent_;
  int queries_;
  Staging staging_;
  // Opaque, or each piece's offset would become an OR with a register of its own.
  int first_key_ = opaque(t());
  int first_value_ = opaque(g());
  u64 policy_;
  const u8* from_ = nullptr;
  Words keys_[kLoads] = {};
  Words values_[kLoads] = {};
  Quad sums_[kLoads] = {};  // element 64 (i / 4) + 8g + 2 (i mod 4) and the next, for two queries
};

}  // namespace mk
