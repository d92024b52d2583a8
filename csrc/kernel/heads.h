// A query's or a key's norm and rotation, for the step and for prefill. The platform's teams must be declared first.
#pragma once

#include "kernel/kv_cache.h"

namespace mk {

// A thread's pieces of one head. RoPE turns each even element with the odd one after it: the packer orders the
// projections' outputs to match.
struct Head {
  Quad even[kTeamPieces];
  Quad odd[kTeamPieces];
};

// A team covers the cache's width. Its pieces past the head's own width load the first piece, and count as zeros.
MK_INLINE bool in_head(const Shape& shape, int piece) {
  return shape.head_width() == shape.cache_width() || piece < shape.head_width() / 8;
}
MK_INLINE int piece_to_load(const Shape& shape, int piece) { return in_head(shape, piece) ? piece : 0; }

// The constructor only loads, so it can run ahead of the wait for the head.
class Rotation {
 public:
  MK_INLINE Rotation(const Shape& shape, const Weights& weights, const Sequence& sequence, const auto& team, int layer,
                     int position, bool of_key) {
    const int row = shape.local_rope ? 2 * position + load_constant(weights.layer_kinds + layer) : position;
    load(shape, team, sequence.turns + u64(row) * shape.head_width(), turn_);
    if (shape.qk_norm) load(shape, team, weights.head_gains + (2 * layer + of_key) * shape.head_width(), gain_);
  }

  MK_INLINE void apply(const Shape& shape, const auto& team, float scale, Head& head) const {
    if (shape.qk_norm) {
      Quad squares{};
      for (int i = 0; i < team.pieces(); ++i)
        squares = madd(head.even[i], head.even[i], madd(head.odd[i], head.odd[i], squares));
      scale *= inverse_root(madd(team.sum(total(squares)), 1.f / shape.head_dim, shape.norm_epsilon));
    }
    for (int i = 0; i < team.pieces(); ++i) {
      Quad a = head.even[i], b = head.odd[i];
      if (shape.qk_norm) a = a * gain_.even[i], b = b * gain_.odd[i];
      const Quad cos = turn_.even[i], sin = turn_.odd[i];
      head.even[i] = madd(a, cos, b * sin * -1.f) * scale;
      head.odd[i] = madd(b, cos, a * sin) * scale;
    }
  }

 private:
  static MK_INLINE void load(const Shape& shape, const auto& team, const float* halves, Head& to) {
    for (int i = 0; i < team.pieces(); ++i) {
      const float* from = halves + 4 * piece_to_load(shape, team.piece(i));
      to.even[i] = load_quad(from), to.odd[i] = load_quad(from + shape.head_width() / 2);
    }
  }

  Head turn_;
  Head gain_;
};

}  // namespace mk
