// Attention over the paged cache, split across the workers.
//
// Page p goes to accumulator p mod Shape::splits, and within it block b goes to the worker's reader b mod kReaders.
// Readers and then accumulators are merged in index order. This pass's keys and values are rounded as the cache rounds
// them and take their places in the same blocks. So a row's bits depend on nothing but its own position and history.
#pragma once

#include "kernel/heads.h"
#include "kernel/projections.h"

namespace mk {

// What the rows of one run see in one layer.
struct Scope {
  int layer;
  int ordinal;
  int window;
  Extent extent;
  int first_page;
  int splits;  // how many accumulators have any of it

  MK_INLINE Scope(const Shape& shape, const Weights& weights, const Run& run, int layer)
      : layer(layer), ordinal(layer_ordinal(shape, weights, layer)) {
    window = shape.window && load_constant(weights.layer_kinds + layer) == kWindowed ? shape.window : 1 << 30;
    extent = {shape.window ? greater(run.start + 1 - window, 0) : shape.first_position(), run.start,
              run.start + run.rows};
    first_page = u32(extent.begin) / kPagePositions;
    splits = lesser(shape.splits, int(u32(extent.end - 1) / kPagePositions) + 1 - first_page);
  }
};

// One accumulator of a few of one KV head's queries in one run. Those are numbered row by row.
struct Task {
  const Run& run;
  int kv_head;
  int page;  // the accumulator's first
  int first_query;
  int queries;

  MK_INLINE int row(const Shape& shape, int query) const { return u32(first_query + query) / group(shape); }
  MK_INLINE int head(const Shape& shape, int query) const {
    return kv_head * group(shape) + u32(first_query + query) % group(shape);
  }
  MK_INLINE bool owns(const Shape& shape, int position) const {
    return u32(position) / kPagePositions % shape.splits == u32(page) % shape.splits;
  }
  static MK_INLINE int group(const Shape& shape) { return shape.heads / shape.kv_heads; }
};

// Receives and rotates the task's queries, and the run's keys and values. One task adds those to the cache.
MK_INLINE void stage_heads(Worker& worker, const auto& pass, int layer, const Task& task, const Staging& staging) {
  const Shape shape = pass.shape();
  const Run& run = task.run;
  const int words = shape.head_width() / 2;
  const bool has_fresh = task.owns(shape, run.start) || task.owns(shape, run.start + run.rows - 1);
  worker.each_team(pass, task.queries + has_fresh * run.rows, [&](const auto& team, int index) {
    const bool is_key = index >= task.queries;
    const int row = is_key ? index - task.queries : task.row(shape, index), position = run.start + row;
    const Rotation rotation(shape, pass.weights(), run.sequence, team, layer, position, is_key);
    u8* block = kv_block(shape, run.sequence, layer_ordinal(shape, pass.weights(), layer), task.kv_head, position);
    const u32* own = pass.boxes.input(run.first_row + row, layer, kAttention) +
                     (is_key ? shape.heads + task.kv_head : task.head(shape, index)) * words;
    const u32* its_value = is_key ? own + shape.kv_heads * words : own;

    Head head;
    Words values[kTeamPieces];
    for (int i = 0; i < team.pieces(); ++i) {
      const u32 start = in_head(shape, team.piece(i)) ? kEmpty : 0;
      Words got[2] = {{{start}}, {{is_key ? start : 0}}};
      worker.watchdog.receive(got, [&](int part) { return (part ? its_value : own) + 4 * team.piece(i); });
      head.even[i] = evens(got[0]), head.odd[i] = odds(got[0]), values[i] = got[1];
    }
    rotation.apply(shape, team, is_key ? 1.f : shape.query_scale, head);

    for (int i = 0; i < team.pieces(); ++i) {
      const int piece = team.piece(i);
      if (!is_key) {
        staging.query(index)[piece] = arrange_query(to_bf16(head.even[i], head.odd[i]));
        continue;
      }
      const Quad even = evens(values[i]), odd = odds(values[i]);
      // FP8 would hide a NaN.
      if (shape.fp8_cache && !is_finite(total(head.even[i] + head.odd[i] + even + odd)))
        worker.report(kNotFinite + worker.watchdog.place());
      const Words key = to_piece(shape, head.even[i], head.odd[i]);
      const Words value = shape.fp8_cache ? to_piece(shape, even, odd) : values[i];
      staging.entry(false, row)[piece] = key, staging.entry(true, row)[piece] = value;
      if (task.first_query == 0 && task.owns(shape, position) && !worker.watchdog.gave_up()) {
        store_piece(shape, block, false, u32(position) % kBlockPositions, piece, key);
        store_piece(shape, block, true, u32(position) % kBlockPositions, piece, value);
      }
    }
  });
}

// One step of the online softmax: turns a block's scores into weights, and says how much of the old sums to keep.
// A position that a query does not see changes no bit of its result.
template <class Reader>
MK_INLINE void weigh(const Shape& shape, const Scope& scope, const Task& task, int first_position, Reader& reader) {
  for (int i = 0; i < reader.queries(); ++i) {
    const int query = reader.query(i);
    const int own_position = query < task.queries ? scope.extent.fresh + task.row(shape, query) : -1;
    const u32 seen = shape.fuses ? greater(own_position + 1 - shape.first_position(), 0) : scope.window;
    float* scores = reader.scores[i];
    MK_SIMD
    for (int j = 0; j < Reader::kScores; ++j) {
      const u32 age = own_position - (first_position + reader.offset(j));
      scores[j] = age < seen ? scores[j] : minus_infinity();
    }
    const float block_peak = fold<Reader::kScores>(scores, [](float a, float b) { return greater(a, b); });
    const float peak = greater(reader.peak[i], reader.greatest(block_peak));
    MK_SIMD
    for (int j = 0; j < Reader::kScores; ++j) scores[j] = exponential(scores[j] - peak);
    reader.keep[i] = exponential(reader.peak[i] - peak);
    reader.peak[i] = peak;
    reader.mass[i] =
        madd(reader.mass[i], reader.keep[i], fold<Reader::kScores>(scores, [](float a, float b) { return a + b; }));
  }
}

MK_INLINE void publish_head(Worker& worker, const auto& pass, int layer, int row, int head, int quad, Partial whole) {
  const Shape shape = pass.shape();
  if (shape.sinks)
    whole.merge({{}, bit_cast<float>(load_constant(pass.weights().sinks + layer * shape.heads + head)), 1});
  Quad y = whole.sum * quotient(kInputScale, whole.mass);
  if (shape.gated_attention) {
    const int first = (shape.heads + 2 * shape.kv_heads + head) * shape.head_width() / 2 + quad / 2 * 4;
    const Words gates = worker.watchdog.receive(pass.boxes.input(row, layer, kAttention) + first);
    y = times_sigmoid(y, quad % 2 ? from_bf16(gates[2], gates[3]) : from_bf16(gates[0], gates[1]));
  }
  publish(pass.boxes.input(row, layer, kOutput), head * shape.head_width() + 4 * quad, y);
}

MK_INLINE void run_task(Worker& worker, const auto& pass, const Scope& scope, const Task& task) {
  const Shape shape = pass.shape();
  const Extent& extent = scope.extent;
  Reader reader(worker, pass, extent, task.queries);
  const auto after = [&](int position) {
    position += kReaders * kBlockPositions;
    const bool turned_page = u32(position) % kPagePositions < kReaders * kBlockPositions;
    return position + (turned_page ? (shape.splits - 1) * kPagePositions : 0);
  };
  const auto address = [&](int position) -> const u8* {
    return position < extent.fresh ? kv_block(shape, task.run.sequence, scope.ordinal, task.kv_head, position)
                                   : nullptr;
  };

  int position = task.page * kPagePositions + reader.index() * kBlockPositions;
  while (position + kBlockPositions <= extent.begin) position = after(position);
  // The first block is on its way before the wait for the queries, and the next is always on its way to the cache.
  const u8* block = address(position);
  reader.prefetch(block);
  reader.fetch(block, position, address(after(position)));
  stage_heads(worker, pass, opaque(scope.layer), task, reader.staging());
  reader.start();
  while (position < extent.end) {
    reader.score(position);
    weigh(shape, scope, task, position, reader);
    reader.add(position);
    position = after(position);
    if (position >= extent.end) break;
    reader.fetch(address(position), position, address(after(position)));
  }

  // The loop above needs the registers, so nothing of what follows may be worked out ahead of it.
  const int layer = opaque(scope.layer);
  worker.enter(pass.place(layer, kAttention));
  reader.merge([&](int query, int quad, const Partial& partial) {
    const int row = task.run.first_row + task.row(shape, query), head = task.head(shape, query);
    if (scope.splits == 1) return publish_head(worker, pass, layer, row, head, quad, partial);
    u32* to = pass.instance.partials + partial_at(shape, layer_ordinal(shape, pass.weights(), layer), row, head) +
              u32(opaque(task.page)) % shape.splits * partial_words(shape);
    post4(to + 4 * quad, postable(partial.sum));
    if (quad == 0) post4(to + shape.head_width(), {{postable(partial.peak), postable(partial.mass), 0, 0}});
  });
}

// The live accumulators of one head of one row, in index order.
struct Accumulators {
  int row;
  int head;
  int count;  // 0 if the only one has published the head itself
  int first;
  u32* words;

  MK_INLINE Accumulators(Worker& worker, const auto& pass, int layer, u32 index) {
    const Shape shape = pass.shape();
    row = index / shape.heads, head = index % shape.heads;
    const Scope scope(shape, pass.weights(), worker.schedule().run_of(row), layer);
    count = scope.splits > 1 ? scope.splits : 0;
    first = u32(scope.first_page) % shape.splits;
    words = pass.instance.partials + partial_at(shape, scope.ordinal, row, head);
  }

  MK_INLINE u32* entry(const Shape& shape, int live) const {
    const int wrapped = greater(first + count - shape.splits, 0);
    return words + (live < wrapped ? live : first + live - wrapped) * partial_words(shape);
  }
};

// The sixth exchange, needed only where a history spans more than one page.
MK_INLINE void merge_splits(Worker& worker, const auto& pass, int layer) {
  constexpr int kQuads = Worker::kMergedQuads, kVectors = kQuads + 1, kAtOnce = 8 / kQuads;
  const Shape shape = pass.shape();
  const int quads = shape.head_width() / 4, spans = ceil_div(quads, kQuads), workers = worker.launch.workers;
  const int own_heads = (pass.rows * shape.heads - worker.index + workers - 1) / workers;
  if (own_heads <= 0) return;

  worker.each(own_heads * spans, [&](int item) {
    const Accumulators parts(worker, pass, layer, worker.index + item / spans * workers);
    const int first = item % spans * kQuads, count = kQuads == 1 ? 1 : lesser(kQuads, quads - first);
    Partial wholes[kQuads];
    for (int done = 0; done < parts.count; done += kAtOnce) {
      // Of each accumulator, the sums and then the peak and the mass.
      const auto address = [&](int i) {
        const int at = i % kVectors < count ? 4 * (first + i % kVectors) : shape.head_width();
        return parts.entry(shape, done + i / kVectors) + at;
      };
      Words got[kVectors * kAtOnce];
      MK_UNROLL
      for (int i = 0; i < kVectors * kAtOnce; ++i) got[i] = {{done + i / kVectors < parts.count ? kEmpty : 0}};
      worker.watchdog.receive(got, address);
      MK_UNROLL
      for (int i = 0; i < kAtOnce * kQuads; ++i) {
        const Words* part = got + i / kQuads * kVectors;
        const Quad scalars = bit_cast<Quad>(part[kQuads]);
        if (done + i / kQuads < parts.count)
          wholes[i % kQuads].merge({bit_cast<Quad>(part[i % kQuads]), scalars[0], scalars[1]});
      }
    }
    for (int i = 0; parts.count && i < count; ++i)
      publish_head(worker, pass, layer, parts.row, parts.head, first + i, wholes[i]);
  });
  worker.synchronize();
  for (int own = 0; own < own_heads; ++own) {
    const Accumulators parts(worker, pass, layer, worker.index + own * workers);
    worker.each(parts.count * (quads + 1),
                [&](int i) { store4(parts.entry(shape, i / (quads + 1)) + 4 * (i % (quads + 1)), empty_words()); });
  }
}

MK_LARGE void attend(Worker& worker, const auto& pass, int layer) {
  const Shape shape = pass.shape();
  const Schedule& schedule = worker.schedule();
  const int workers = worker.launch.workers;
  worker.enter(pass.place(layer, kAttention));
  // The plan gives the last workers the fewest tiles, so tasks are dealt from that end. Neighbours read the same
  // pages at the same time, so memory is read once for them all.
  u32 item = workers - 1 - worker.index;
  for (int index = 0; index < schedule.run_count;) {
    const Run& run = schedule.runs[index];
    const Scope scope(shape, pass.weights(), run, layer);
    const int queries = run.rows * Task::group(shape), reads = shape.kv_heads * scope.splits;
    // Queries share a read only when the run's share of the workers is too few to spread them over.
    int shift = least_queries_shift(shape);
    const auto shares = [&] { return (queries - 1 >> shift) + 1; };
    while (1 << shift < kMaxQueries && shares() * reads * pass.rows > workers * run.rows) ++shift;
    if (item >= u32(shares() * reads)) {
      item -= shares() * reads, ++index;
      continue;
    }
    const u32 read = item / shares();
    const int first_query = item - read * shares() << shift, page = scope.first_page + read / shape.kv_heads;
    run_task(worker, pass, scope,
             {run, int(read % shape.kv_heads), page, first_query, lesser(1 << shift, queries - first_query)});
    item += workers;
  }
  if (schedule.spans_pages) merge_splits(worker, pass, layer);
}

}  // namespace mk
