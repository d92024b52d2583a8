// The experts' down projections on NVIDIA, as one long product.
//
// Each expert is too narrow to pay for a wait or a barrier of its own. So several experts' inputs are polled at once,
// each warp keeps a scaled sum over all the experts, and the warps meet once.
#pragma once

#include "platform/nvidia/project.h"

namespace mk {

template <Role kRole, class Sink>
MK_INLINE void project_picked(Worker& worker, const Pass<Model<kRole>>& pass, int layer, const Sink& sink) {
  constexpr Shape kShape = model_shape(kRole);
  constexpr int kSets = greater(1, lesser(kShape.picks, 16 / Operands<kRole, kExpertDown>::kOperandVectors));
  using Inputs = Operands<kRole, kExpertDown, kSets>;
  static_assert(kPickedTiles * kTileOutputs == kLanes, "a lane holds one output's scale");
  const Span span = pass.span(kExpertDown);
  const Matrix& matrix = matrix_at(kRole, kShape.place(layer, kExpertDown));
  const Route& route = worker.route();

  MK_KEEP_LOOP
  for (int done = 0; done < span.count; done += kPickedTiles) {
    worker.enter(pass.place(layer, kExpertDown));
    worker.outliers.request(worker.thread());
    const Span tiles = picked_tiles(span, done / kPickedTiles);
    const int lane_row = worker.lane() / 4, experts = route.count;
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
          const float low = shuffle(scales[set], tile * kTileOutputs + lane_row);
          const float high = shuffle(scales[set], tile * kTileOutputs + lane_row + 8);
          const Quad total = madd(sum, Quad{{low, low, high, high}}, tile ? totals[1] : totals[0]);
          if (tile)
            totals[1] = total;
          else
            totals[0] = total;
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
    finish_batch<kExpertDown>(worker, pass, batch, finish, sink, prepared);
  }
}

}  // namespace mk
