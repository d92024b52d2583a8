// The experts' down projections on a GPU, as one long product.
//
// Each expert is too narrow to pay for a wait or a barrier of its own. So several experts' inputs are polled at once,
// each slice keeps a scaled sum over all the experts, and the slices meet once.
#pragma once

#include "platform/gpu/project.h"

namespace mk {

template <Role kRole, class Sink>
MK_INLINE void project_picked(Worker& worker, const Pass<Model<kRole>>& pass, int layer, const Sink& sink) {
  constexpr Shape kShape = model_shape(kRole);
  constexpr int kSets = greater(1, lesser(kShape.picks, 16 / Operands<kRole, kExpertDown>::kOperandVectors));
  using Inputs = Operands<kRole, kExpertDown, kSets>;
  static_assert(kPickedTiles * kTileOutputs <= kLanes, "a lane holds one output's scale");
  const Span span = pass.span(kExpertDown);
  const Matrix& matrix = matrix_at(kRole, kShape.place(layer, kExpertDown));
  const Route& route = worker.route();

  MK_KEEP_LOOP
  for (int done = 0; done < span.count; done += kPickedTiles) {
    worker.enter(pass.place(layer, kExpertDown));
    worker.outliers.request(worker.thread());
    const Span tiles = picked_tiles(span, done / kPickedTiles);
    const int lane_row = row_of(worker.lane()), experts = route.count;
    Quad totals[kPickedTiles] = {};
    MK_KEEP_LOOP
    for (int first = 0; first < experts; first += kSets) {
      Inputs x(worker, pass.boxes.input(lane_row, layer, kExpertDown), false);
      float scales[kSets];
      MK_UNROLL
      for (int set = 0; set < kSets; ++set) {
        const int expert = route.experts[lesser(first + set, experts - 1)];
        x.choose(set, lane_row < pass.rows && first + set < experts ? route.pick(kShape, lane_row, expert) : -1);
        const int output = tiles.first * kTileOutputs + (worker.lane() & tiles.count * kTileOutputs - 1);
        scales[set] = bit_cast<float>(load_constant(matrix.scales() + expert * kShape.stream_width() + output));
      }
      x.template gather<false>(0);
      MK_UNROLL
      for (int set = 0; set < kSets; ++set) {
        MK_KEEP_LOOP
        for (int tile = 0; tile < tiles.count && first + set < experts; ++tile) {
          const Quad sum = x.product(matrix.format, tile > 0, set);
          const Quad scale =
              quad_of([&](int i) { return shuffle(scales[set], tile * kTileOutputs + sum_output(worker.lane(), i)); });
          MK_UNROLL
          for (int i = 0; i < 4 * kPickedTiles; ++i) {
            float& total = totals[i / 4][i % 4];
            total = choose(tile == i / 4, madd(sum[i % 4], scale[i % 4], total), total);
          }
        }
      }
    }
    worker.ring.release(worker.lane());

    const Batch batch(tiles, 0, pass.rows, worker.thread());
    Finish finish{all(1)};
    decltype(sink.prepare(0, 0)) prepared{};
    if (batch.live)
      finish.load_picked(kShape, matrix, route, batch.row, batch.output),
          prepared = sink.prepare(batch.row, batch.output);
    MK_UNROLL
    for (int tile = 0; tile < kPickedTiles; ++tile) hand_in(worker, batch, pass.rows, tile, totals[tile]);
    finish_batch<kExpertDown>(worker, pass, batch, finish, worker.await_outliers(), sink, prepared);
  }
}

}  // namespace mk
