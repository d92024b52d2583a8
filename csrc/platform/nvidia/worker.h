// A worker on NVIDIA: the eight consumer warps of one block.
#pragma once

#include "platform/nvidia/outliers.h"
#include "platform/nvidia/ring.h"

namespace mk {

// The lanes that hold one attention head, eight elements each. A spare lane shadows the first and counts for nothing.
class Team {
 public:
  static constexpr int kPieces = model_shape().head_width() / 8;
  static constexpr int kSize = kPieces <= 4 ? 4 : kPieces <= 8 ? 8 : kPieces <= 16 ? 16 : 32;
  static constexpr int kCount = kThreads / kSize;
  static constexpr int kDepth = 4;  // positions that a team has in flight
  static constexpr int kMaxPieces = 1;

  struct Fetched {
    Words words;
    MK_INLINE Words operator[](int) const { return words; }
  };

  MK_INLINE explicit Team(int thread) : thread_(thread) {}
  MK_INLINE int index() const { return thread_ / kSize; }
  MK_INLINE constexpr int pieces() const { return 1; }
  MK_INLINE int piece(int) const { return spare() ? 0 : member(); }
  MK_INLINE float sum(float part) const { return lane_sum<1, kSize>(spare() ? 0.f : part); }

  MK_INLINE Fetched fetch(const u32* base, int offset, bool live) const {
    return {live ? load_written4(base + offset + 4 * piece(0)) : Words{}};
  }

 private:
  MK_INLINE int member() const { return thread_ % kSize; }
  MK_INLINE bool spare() const { return kPieces < kSize && member() >= kPieces; }

  u32 thread_;
};

// A run of tiles that is finished after one barrier, and the four outputs of it that this thread finishes.
struct Batch {
  int first_tile;
  int tiles;
  int row_outputs;  // the distance between rows in Handover::sums
  int row;
  int output;
  bool live;
  bool warp_live;

  MK_INLINE Batch(Span span, int done, int rows, int thread)
      : first_tile(span.first + done),
        tiles(lesser(batch_tiles(rows), span.count - done)),
        row_outputs(batch_tiles(rows) * kTileOutputs) {
    const int within = 4 * thread & (row_outputs - 1);
    row = thread >> (rows > 4 ? 3 : rows > 2 ? 4 : 5);
    output = first_tile * kTileOutputs + within;
    live = row < rows && within < tiles * kTileOutputs;
    warp_live = thread / kLanes * kLanes * 4 < rows * row_outputs;
  }

  template <class Sink, class Prepared, class Value>
  MK_INLINE void deliver(const Sink& sink, const Prepared& prepared, Value value) const {
    if constexpr (Sink::kSumsTiles) {
      if (!warp_live) return;
      const float sum = lane_sum<1, 4>(live ? sink.take(row, output, value(), prepared) : 0.f);
      if (live && output % kTileOutputs == 0) sink.take_tile(row, output / kTileOutputs, sum);
    } else if (live) {
      sink.take(row, output, value(), prepared);
    }
  }
};

class Worker : public WorkerBase {
 public:
  RingReader ring;
  OutlierReader outliers;

  MK_INLINE explicit Worker(const Launch& launch) : WorkerBase(launch, block_index()) {}

  static MK_INLINE constexpr Shape shape() { return model_shape(); }
  MK_INLINE Span span(Stage stage) const { return shared().spans[stage]; }
  MK_INLINE Quad& residual(int row, int output) {
    return shared().residual[row][(output - span(kOutput).first * kTileOutputs) / 4];
  }
  MK_INLINE Team team() const { return Team(thread_); }

  // Reading the thread's number afresh keeps the compiler from working out every stage's addresses ahead of the step
  // loop, and spilling them.
  MK_INLINE void enter(int place) {
    watchdog.enter(place);
    thread_ = thread_index();
  }

  MK_INLINE int thread() const { return thread_; }
  MK_INLINE int warp() const { return u32(thread_) / kLanes; }
  MK_INLINE int lane() const { return u32(thread_) % kLanes; }
  MK_INLINE bool first_thread() const { return thread_ == 0; }
  MK_INLINE void synchronize() { sync_first<kThreads>(); }

  // Fill outbox(), then read what hand_over() returns, up to the next hand_over().
  MK_INLINE Handover& outbox() { return shared().handover[turn_]; }
  MK_INLINE const Handover& hand_over() {
    const Handover& filled = outbox();
    turn_ ^= 1;
    synchronize();
    return filled;
  }

  template <class Body>
  MK_INLINE void each(int count, Body body) {
    MK_KEEP_LOOP
    for (int i = thread_; i < count; i += kThreads) body(i);
  }

  // Merges a ballot over all threads, in a fixed order.
  template <class T>
  MK_INLINE T reduce(T mine) {
    struct Raw {
      float words[kBallotWords];
    };
    const auto merge_lanes = [&](int lanes) {
      MK_KEEP_LOOP
      for (int distance = 1; distance < lanes; distance *= 2) {
        Raw other = bit_cast<Raw>(mine);
        MK_UNROLL
        for (int i = 0; i < kBallotWords; ++i) other.words[i] = shuffle_xor(other.words[i], distance);
        mine.merge(bit_cast<T>(other));
      }
    };
    merge_lanes(kLanes);
    Raw raw = bit_cast<Raw>(mine);
    MK_UNROLL
    for (int i = 0; i < kBallotWords; ++i)
      if (lane() == 0) outbox().scalars[warp()][i] = raw.words[i];
    const Handover& all_warps = hand_over();
    MK_UNROLL
    for (int i = 0; i < kBallotWords; ++i) raw.words[i] = all_warps.scalars[lane() % kWarps][i];
    mine = bit_cast<T>(raw);
    merge_lanes(kWarps);
    return mine;
  }

  // Merges the teams' blends, and calls publish(pair, even, odd, mass) once for each pair of elements.
  template <class Publish>
  MK_INLINE void merge(const Blend<1>& blend, Publish publish) {
    float peak = blend.peak;
    MK_UNROLL
    for (int distance = Team::kSize; distance < kLanes; distance *= 2)
      peak = greater(peak, shuffle_xor(peak, distance));
    const float weight = exponential(blend.peak - peak);
    const auto over_teams = [&](float value) { return lane_sum<Team::kSize, kLanes>(value * weight); };
    const float mass = over_teams(blend.mass);
    const Quad even = quad_of([&](int i) { return over_teams(blend.sum.even[0][i]); });
    const Quad odd = quad_of([&](int i) { return over_teams(blend.sum.odd[0][i]); });
    if (lane() < Team::kPieces)
      outbox().sums[warp()][lane()] = even, outbox().sums[warp()][Team::kPieces + lane()] = odd;
    if (lane() == 0) outbox().scalars[warp()][0] = peak, outbox().scalars[warp()][1] = mass;

    const Handover& warps = hand_over();
    const int pair = thread_;
    if (pair >= 4 * Team::kPieces) return;
    float top = warps.scalars[0][0], even_sum = 0, odd_sum = 0, mass_sum = 0;
    MK_UNROLL
    for (int w = 1; w < kWarps; ++w) top = greater(top, warps.scalars[w][0]);
    MK_UNROLL
    for (int w = 0; w < kWarps; ++w) {
      const float share = exponential(warps.scalars[w][0] - top);
      even_sum = madd(share, warps.sums[w][pair / 4][pair % 4], even_sum);
      odd_sum = madd(share, warps.sums[w][Team::kPieces + pair / 4][pair % 4], odd_sum);
      mass_sum = madd(share, warps.scalars[w][1], mass_sum);
    }
    publish(pair, even_sum, odd_sum, mass_sum);
  }

  // Feeds a sink with value(row, output) over a span of tiles.
  template <class Sink, class Value>
  MK_INLINE void produce(Span tiles, int rows, const Sink& sink, Value value) {
    for (int done = 0; done < tiles.count; done += batch_tiles(rows)) {
      const Batch batch(tiles, done, rows, thread_);
      decltype(sink.prepare(0)) prepared{};
      if (batch.live) prepared = sink.prepare(batch.output);
      batch.deliver(sink, prepared, [&] { return value(batch.row, batch.output); });
    }
  }

 private:
  int thread_ = thread_index();
  int turn_ = 0;
};

}  // namespace mk
