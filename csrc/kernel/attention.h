// Attention, with q/k norm and RoPE. A worker takes a whole (row, query head).
//
// The worker's threads form teams, and position p goes to team p mod Team::kCount. A team takes its positions one at
// a time in ascending order, so a key gives the same bits whether it comes from the cache or from this pass.
#pragma once

#include "kernel/launch.h"

namespace mk {

using Head = HeadPieces<Team::kMaxPieces>;
using HeadBlend = Blend<Team::kMaxPieces>;

// One KV head's entries in one layer.
struct History {
  const Worker& worker;
  int layer;
  int kv_head;

  MK_INLINE u32* entry(int position) const {
    const Shape shape = worker.shape();
    u32* page = load_pointer(worker.launch.sequence.pages + u32(position) / kPagePositions);
    return page + u64((layer * shape.kv_heads + kv_head) * kPagePositions + u32(position) % kPagePositions) *
                      shape.entry_words();
  }
};

// A team's share of kPositions cached positions. Loading starts in the constructor.
struct CachedBlock {
  static constexpr int kPositions = Team::kDepth * Team::kCount;
  static_assert(kPagePositions % kPositions == 0, "a block lies in one page");

  Team::Fetched keys[Team::kDepth];
  Team::Fetched values[Team::kDepth];

  MK_INLINE CachedBlock(const Team& team, const History& history, int base, int begin, int end) {
    const int words = history.worker.shape().entry_words();
    const u32* first = base < end ? history.entry(base) : nullptr;
    MK_UNROLL
    for (int slot = 0; slot < Team::kDepth; ++slot) {
      const int offset = slot * Team::kCount + team.index();
      // What is out of range reads as zeros: stale memory may hold a NaN, and 0 x NaN is NaN.
      const bool live = base + offset >= begin && base + offset < end;
      keys[slot] = team.fetch(first, offset * words, live);
      values[slot] = team.fetch(first, offset * words + words / 2, live);
    }
  }
};

// A position that is not `live` changes nothing.
template <class Pieces>
MK_INLINE void absorb(const Team& team, HeadBlend& blend, const Head& query, const Pieces& key, const Pieces& value,
                      bool live) {
  Quad even{}, odd{};
  for (int i = 0; i < team.pieces(); ++i) {
    even = madd(query.even[i], evens(key[i]), even);
    odd = madd(query.odd[i], odds(key[i]), odd);
  }
  const float dot = team.sum(total(even + odd));
  const float score = live ? dot : minus_infinity();
  const bool rises = score > blend.peak;
  const float ratio = exponential(rises ? blend.peak - score : score - blend.peak);
  const float keep = rises ? ratio : 1.f, weight = rises ? 1.f : ratio;
  blend.peak = rises ? score : blend.peak;
  blend.mass = madd(blend.mass, keep, weight);
  for (int i = 0; i < team.pieces(); ++i) {
    blend.sum.even[i] = madd(blend.sum.even[i], all(keep), evens(value[i]) * weight);
    blend.sum.odd[i] = madd(blend.sum.odd[i], all(keep), odds(value[i]) * weight);
  }
}

// The norm and the rotation of a query or a key. The constructor only loads, so it can run ahead of the wait.
class Rotation {
 public:
  MK_INLINE Rotation(const Worker& worker, const Team& team, int layer, int position, bool of_key) {
    const Shape shape = worker.shape();
    load(team, turn_, worker.launch.sequence.turns + u64(position) * shape.head_width(), shape);
    if (shape.qk_norm)
      load(team, gain_, worker.launch.weights.head_gains + (2 * layer + of_key) * shape.head_width(), shape);
  }

  MK_INLINE void apply(const Shape& shape, const Team& team, const Words* pieces, float scale, Head& result) const {
    if (shape.qk_norm) {
      Quad squares{};
      for (int i = 0; i < team.pieces(); ++i)
        squares = madd(evens(pieces[i]), evens(pieces[i]), madd(odds(pieces[i]), odds(pieces[i]), squares));
      scale *= inverse_root(madd(team.sum(total(squares)), 1.f / shape.head_dim, shape.norm_epsilon));
    }
    for (int i = 0; i < team.pieces(); ++i) {
      Quad a = evens(pieces[i]), b = odds(pieces[i]);
      if (shape.qk_norm) a = a * gain_.even[i], b = b * gain_.odd[i];
      const Quad cos = turn_.even[i], sin = turn_.odd[i];
      result.even[i] = madd(a, cos, b * sin * -1.f) * scale;
      result.odd[i] = madd(b, cos, a * sin) * scale;
    }
  }

 private:
  static MK_INLINE void load(const Team& team, Head& to, const float* halves, const Shape& shape) {
    for (int i = 0; i < team.pieces(); ++i) {
      to.even[i] = load_quad(halves + 4 * team.piece(i));
      to.odd[i] = load_quad(halves + shape.head_width() / 2 + 4 * team.piece(i));
    }
  }

  Head turn_;
  Head gain_;
};

// One row's query, with the key and value that this pass made for `key_row`, rounded as the cache rounds them.
struct Fresh {
  Head query;
  Words key[Team::kMaxPieces];
  Words value[Team::kMaxPieces];

  MK_INLINE void receive(Worker& worker, const Team& team, const Pass& pass, const History& history, int row, int head,
                         int key_row) {
    const Shape shape = worker.shape();
    const int words = shape.head_width() / 2;
    const Rotation of_query(worker, team, history.layer, pass.position + row, false);
    const Rotation of_key(worker, team, history.layer, pass.position + key_row, true);
    const u32* q = pass.boxes.input(row, history.layer, kAttention) + head * words;
    const u32* k = pass.boxes.input(key_row, history.layer, kAttention) + (shape.heads + history.kv_head) * words;
    const u32* v = k + shape.kv_heads * words;

    Words raw_query[Team::kMaxPieces];
    for (int i = 0; i < team.pieces(); ++i) {
      Words got[3] = {{{kEmpty}}, {{kEmpty}}, {{kEmpty}}};
      worker.watchdog.receive(got, [&](int part) { return (part == 0 ? q : part == 1 ? k : v) + 4 * team.piece(i); });
      raw_query[i] = got[0], key[i] = got[1], value[i] = got[2];
    }
    Head turned;
    of_query.apply(shape, team, raw_query, shape.query_scale, query);
    of_key.apply(shape, team, key, 1.f, turned);
    for (int i = 0; i < team.pieces(); ++i) key[i] = to_bf16(turned.even[i], turned.odd[i]);
  }

  MK_INLINE void save(const Team& team, const History& history, int position) const {
    u32* entry = history.entry(position);
    for (int i = 0; i < team.pieces(); ++i) {
      store4(entry + 4 * team.piece(i), key[i]);
      store4(entry + history.worker.shape().entry_words() / 2 + 4 * team.piece(i), value[i]);
    }
  }
};

MK_INLINE void attend_head(Worker& worker, const Pass& pass, int layer, int row, int head) {
  const Shape shape = worker.shape();
  const Team team = worker.team();
  const int group = shape.heads / shape.kv_heads;
  const History history{worker, layer, head / group};
  const bool windowed = shape.window && load_constant(worker.launch.weights.windowed + layer);
  const int begin = windowed ? greater(pass.position + row + 1 - shape.window, 0) : 0;

  int base = begin / CachedBlock::kPositions * CachedBlock::kPositions;
  CachedBlock block(team, history, base, begin, pass.position);
  int key_row = u32(team.index() - pass.position) % Team::kCount;  // the first row of this pass that is the team's
  Fresh fresh;
  fresh.receive(worker, team, pass, history, row, head, lesser(key_row, row));

  HeadBlend blend;
  blend.peak = -kLargestFloat, blend.mass = 0;
  for (int i = 0; i < team.pieces(); ++i) blend.sum.even[i] = blend.sum.odd[i] = Quad{};
  for (; base < pass.position; base += CachedBlock::kPositions) {
    const CachedBlock next(team, history, base + CachedBlock::kPositions, begin, pass.position);
    MK_UNROLL
    for (int slot = 0; slot < Team::kDepth; ++slot) {
      const int position = base + slot * Team::kCount + team.index();
      const bool live = position >= begin && position < pass.position;
      if (Team::kCount > 1 || live) absorb(team, blend, fresh.query, block.keys[slot], block.values[slot], live);
    }
    block = next;
  }
  for (;;) {
    absorb(team, blend, fresh.query, fresh.key, fresh.value, key_row <= row && pass.position + key_row >= begin);
    if (Team::kCount >= kMaxRows || key_row + Team::kCount > row) break;
    key_row += Team::kCount;
    fresh.receive(worker, team, pass, history, row, head, key_row);
  }
  if (key_row == row && head % group == 0 && !worker.watchdog.gave_up()) fresh.save(team, history, pass.position + row);

  u32* result = pass.boxes.input(row, layer, kOutput) + head * shape.head_width() / 2;
  worker.merge(blend, [&](int pair, float even, float odd, float mass) {
    const float scale = quotient(kInputScale, mass);
    post(result + pair, to_bf16(even * scale, odd * scale));
  });
}

// The plan gives the last workers the fewest tiles, so heads are dealt from that end.
MK_INLINE void attend(Worker& worker, const Pass& pass, int layer) {
  const int heads = worker.shape().heads, workers = worker.launch.workers;
  worker.enter(worker.shape().place(layer, kAttention));
  for (int item = workers - 1 - worker.index; item < pass.rows * heads; item += workers)
    attend_head(worker, pass, layer, item / heads, item % heads);
}

}  // namespace mk
