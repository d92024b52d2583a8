// Attention's two products on the CPU. A vector's lanes are positions for the scores, and elements for the sums.
#pragma once

#include "platform/cpu/project.h"

namespace mk {
inline namespace MK_TARGET {

constexpr int kReaders = 1;
MK_INLINE constexpr int least_queries_shift(const Shape&) { return 0; }
MK_INLINE Words arrange_query(Words piece) { return piece; }

class Reader {
 public:
  static constexpr int kScores = kBlockPositions;

  alignas(kLineBytes) float scores[kMaxQueries][kScores];
  float peak[kMaxQueries];
  float mass[kMaxQueries];
  float keep[kMaxQueries];

  MK_INLINE Reader(Worker&, const Model& model, const Extent& extent, int queries)
      : shape_(model.shape()),
        extent_(extent),
        queries_(queries),
        pairs_(shape_.cache_width() / 2),
        pair_bytes_(2 * shape_.cache_element_bytes()) {
    for (int query = 0; query < queries; ++query) {
      peak[query] = -kLargestFloat, mass[query] = 0;
      for (int pair = 0; pair < pairs_; ++pair) sums_[query][0][pair] = sums_[query][1][pair] = 0;
    }
  }

  MK_INLINE int index() const { return 0; }
  MK_INLINE int queries() const { return queries_; }
  MK_INLINE int query(int i) const { return i; }
  MK_INLINE int offset(int score) const { return score; }
  MK_INLINE float greatest(float own) const { return own; }

  MK_INLINE Staging staging() { return {staged_, pairs_ / 4}; }
  MK_INLINE void start() {
    for (int query = 0; query < queries_; ++query) {
      for (int pair = 0; pair < pairs_; ++pair) {
        const u32 word = staging().query(query)[pair / 4][pair % 4];
        widened_[query][2 * pair] = low_bf16(word), widened_[query][2 * pair + 1] = high_bf16(word);
      }
    }
  }

  MK_INLINE void prefetch(const u8* block) const {
    for (int at = 0; block && at < shape_.block_bytes(); at += kLineBytes) __builtin_prefetch(block + at);
  }
  MK_INLINE void fetch(const u8* block, int, const u8* next) { block_ = block, next_ = next ? next : block; }

  MK_INLINE void score(int position) {
    const bool whole = extent_.cached(position) && extent_.cached(position + kBlockPositions - 1);
    current_ = whole && !shape_.fp8_cache ? reinterpret_cast<const u32*>(block_) : assemble(block_, position, whole);
    in_groups([&]<int kCount>(int first) { score_group<kCount>(first); });
  }

  MK_INLINE void add(int) {
    in_groups([&]<int kCount>(int first) { add_group<kCount>(first); });
  }

  template <class Publish>
  MK_INLINE void merge(Publish publish) const {
    for (int query = 0; query < queries_; ++query)
      for (int quad = 0; quad < shape_.head_width() / 4; ++quad)
        publish(query, quad,
                {quad_of([&](int i) { return sums_[query][i % 2][2 * quad + i / 2]; }), peak[query], mass[query]});
  }

 private:
  // A bf16 copy of a block, with this pass's entries in place and zeros elsewhere: 0 x NaN is NaN.
  const u32* assemble(const u8* block, int position, bool whole) {
    if (whole) {
      const int pairs = 2 * kBlockPositions * pairs_;
      for (int i = 0; i < pairs; ++i) assembled_[i] = e4m3_to_bf16(reinterpret_cast<const u16*>(block)[i]);
      return assembled_;
    }
    for (int value = 0; value < 2; ++value) {
      for (int offset = 0; offset < kBlockPositions; ++offset) {
        const bool cached = extent_.cached(position + offset), staged = extent_.staged(position + offset);
        for (int piece = 0; piece < pairs_ / 4; ++piece) {
          const Words stored = cached   ? load_piece(shape_, block, value, offset, piece)
                               : staged ? staging().entry(value, position + offset - extent_.fresh)[piece]
                                        : Words{};
          const Words words = piece_to_bf16(shape_, stored);
          for (int i = 0; i < 4; ++i)
            assembled_[cpu::entry_position(2 * pairs_, value, offset, 4 * piece + i)] = words[i];
        }
      }
    }
    return assembled_;
  }

  // Up to four queries at a time, whose running sums fit the registers.
  template <class Body>
  MK_INLINE void in_groups(Body body) {
    int first = 0;
    for (; first + 4 <= queries_; first += 4) body.template operator()<4>(first);
    if (queries_ - first == 3) body.template operator()<3>(first);
    if (queries_ - first == 2) body.template operator()<2>(first);
    if (queries_ - first == 1) body.template operator()<1>(first);
  }

  // sums[query][parity] += pairs[step] x factor(query, step, parity), over `steps` vectors of bf16 pairs.
  template <int kCount, class Factor>
  MK_INLINE void accumulate(Floats (&sums)[kCount][2], const u32* pairs, int stride, int steps, Factor factor) {
#pragma GCC unroll 2
    for (int step = 0; step < steps; ++step) {
      // The next block is asked for as this one is read. All at once, the requests would stall the core.
      __builtin_prefetch(next_ + (pairs + step * stride - current_) * pair_bytes_);
      const Bits bits = load_as<Bits>(pairs + step * stride);
      const Floats even = Floats(bits << 16), odd = Floats(bits & 0xffff0000u);
      MK_UNROLL
      for (int query = 0; query < kCount; ++query) {
        sums[query][0] = vector_madd(even, factor(query, step, 0), sums[query][0]);
        sums[query][1] = vector_madd(odd, factor(query, step, 1), sums[query][1]);
      }
    }
  }

  template <int kCount>
  MK_INLINE void score_group(int first) {
    for (int lane = 0; lane < kBlockPositions; lane += kVectorLanes) {
      Floats sums[kCount][2] = {};
      accumulate(sums, current_ + lane, kBlockPositions, pairs_,
                 [&](int query, int pair, int parity) { return widened_[first + query][2 * pair + parity]; });
      MK_UNROLL
      for (int query = 0; query < kCount; ++query)
        store_floats(&scores[first + query][lane], sums[query][0] + sums[query][1]);
    }
  }

  template <int kCount>
  MK_INLINE void add_group(int first) {
    for (int lane = 0; lane < pairs_; lane += kVectorLanes) {
      Floats sums[kCount][2];
      MK_UNROLL
      for (int i = 0; i < 2 * kCount; ++i)
        sums[i / 2][i % 2] = load_as<Floats>(&sums_[first + i / 2][i % 2][lane]) * keep[first + i / 2];
      accumulate(sums, current_ + kBlockPositions * pairs_ + lane, pairs_, kBlockPositions,
                 [&](int query, int position, int) { return scores[first + query][position]; });
      MK_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) store_floats(&sums_[first + i / 2][i % 2][lane], sums[i / 2][i % 2]);
    }
  }

  const Shape& shape_;
  Extent extent_;
  int queries_;
  int pairs_;
  int pair_bytes_;
  const u8* block_;
  const u8* next_;
  const u32* current_;
  Words staged_[Staging::vectors() * kMaxHeadDim / 8];
  alignas(kLineBytes) float widened_[kMaxQueries][kMaxHeadDim];
  alignas(kLineBytes) float sums_[kMaxQueries][2][kMaxHeadDim / 2];  // even elements, then odd ones
  alignas(kLineBytes) u32 assembled_[kBlockPositions * kMaxHeadDim];
};

}  // namespace MK_TARGET
}  // namespace mk
