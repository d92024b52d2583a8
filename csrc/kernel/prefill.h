// The chores of prefill. The platform's Crew must be declared first.
//
// A crew is any number of gangs. A gang's threads can sum a value and order their writes; gangs never meet.
#pragma once

#include "kernel/embedding.h"
#include "kernel/heads.h"
#include "kernel/prefill_recurrence.h"

namespace mk {

template <class T>
MK_INLINE void unpack(const auto& crew, const Chore& chore) {
  constexpr int kSlabUnits = 8, kSlabColumns = kSlabUnits * kUnitColumns;
  const Shape shape = crew.shape();
  const Matrix matrix = chore.weights.matrices[shape.place(chore.layer, chore.stage)];
  const int units = shape.units(chore.stage), columns = shape.columns(chore.stage), slabs = ceil_div(units, kSlabUnits);
  const bool two_terms = matrix.format == Format::kFloat16 && sizeof(T) == 2;
  const u64 stride = two_terms ? 2 * columns : columns;
  crew.each_gang(chore.count * slabs, [&](int item) {
    const int tile = chore.start + item / slabs, slab = item % slabs;
    T* out = static_cast<T*>(chore.out) + u64(item / slabs) * kTileOutputs * stride;
    for (int unit = slab * kSlabUnits; unit < lesser(units, (slab + 1) * kSlabUnits); ++unit) {
      const u8* from = matrix.tiles + (u64(tile) * units + unit) * unit_bytes(matrix.format);
      crew.decode_unit(matrix.format, from, [&](int output, int offset, Quad even, Quad odd, float group_scale) {
        const int column = unit * kUnitColumns + offset;
        if (column >= columns) return;
        if (!is_plain(matrix.format)) {
          const float scale = matrix.scales()[tile * kTileOutputs + output];
          even = even * kInputScale * group_scale * scale, odd = odd * kInputScale * group_scale * scale;
        }
        write(out + output * stride + column, {even, odd});
        if (!two_terms) return;
        const Eight leading = Eight::of(to_bf16(even, odd));
        write(out + output * stride + columns + column, {even + leading.even * -1.f, odd + leading.odd * -1.f});
      });
    }
    crew.synchronize();
    const u32 first = matrix.first_outliers()[tile];
    crew.each_member(matrix.first_outliers()[tile + 1] - first, [&](int i) {
      const Outlier outlier = matrix.outliers()[first + i];
      if (int(outlier.column) / kSlabColumns == slab)
        write_one(out + outlier.output % kTileOutputs * stride + outlier.column, outlier.value);
    });
  });
}

// `stage` is kGateUp, or kQkv: of the layer after the last for the head.
template <class T>
MK_INLINE void add_and_norm(const auto& crew, const Chore& chore) {
  const Shape shape = crew.shape();
  const bool mid_layer = chore.stage == kGateUp;
  const Product<T> y(chore, shape, kOutput);
  const int width = shape.stream_width(), norm = 2 * chore.layer + mid_layer;
  const float* gains = chore.weights.gains + norm * width;
  crew.each_gang(chore.count, [&](int token) {
    float* residual = chore.residual + u64(token) * width;
    const auto inverse_rms = [&](auto piece) {
      Quad squares{};
      crew.each_member(width / 8, [&](int i) {
        const Eight x = piece(8 * i);
        squares = madd(x.even, x.even, madd(x.odd, x.odd, squares));
      });
      return inverse_root(madd(crew.sum(total(squares)), 1.f / shape.hidden, shape.norm_epsilon));
    };
    const bool normalised = shape.post_norms && chore.in;
    const float factor = normalised ? inverse_rms([&](int at) { return y.at(token, at); }) : 1;
    const float scale = inverse_rms([&](int at) {
      Eight x = read(residual + at);
      if (!chore.in) return x;
      Eight addend = y.at(token, at) * (factor * shape.residual_scale);
      if (normalised) addend = addend * read(chore.weights.post_gains + (norm - 1) * width + at);
      write(residual + at, x = x + addend);
      return x;
    });
    crew.each_member(width / 8, [&](int i) {
      write(static_cast<T*>(chore.out) + u64(token) * width + 8 * i,
            read(residual + 8 * i) * read(gains + 8 * i) * scale);
    });
  });
}

template <class T>
MK_INLINE void gate(const auto& crew, const Chore& chore) {
  const Shape shape = crew.shape();
  const Product<T> y(chore, shape, chore.stage);
  const int pieces = y.outputs / 16;
  crew.each_thread(chore.count * pieces, [&](int item) {
    const int token = item / pieces, output = item % pieces * 16;
    const Eight a = y.at(token, output), b = y.at(token, output + 8);
    // The outputs go gate, gate, up, up. Here the even activations come first.
    float gates[8] = {a.even[0], a.even[2], b.even[0], b.even[2], a.odd[0], a.odd[2], b.odd[0], b.odd[2]};
    float values[8] = {a.even[1], a.even[3], b.even[1], b.even[3], a.odd[1], a.odd[3], b.odd[1], b.odd[3]};
    activate(shape, gates, values);
    write(static_cast<T*>(chore.out) + u64(item) * 8, bit_cast<Eight>(values));
  });
}

template <class T>
MK_INLINE void rotate(const auto& crew, const Chore& chore) {
  const Shape shape = crew.shape();
  const Product<T> y(chore, shape, kQkv);
  const int turned = shape.heads + shape.kv_heads, width = shape.head_width();
  crew.each_team(chore.count * turned, [&](const auto& team, int item) {
    const int token = item / turned, index = item % turned, position = chore.start + token;
    const bool is_key = index >= shape.heads;
    const auto piece_of = [&](int head, int piece) {
      return in_head(shape, piece) ? y.at(token, head * width + 8 * piece) : Eight{};
    };
    Head head;
    for (int i = 0; i < team.pieces(); ++i) {
      const Eight x = piece_of(index, team.piece(i));
      head.even[i] = x.even, head.odd[i] = x.odd;
    }
    Rotation(shape, chore.weights, chore.sequence, team, chore.layer, position, is_key).apply(shape, team, 1.f, head);
    for (int i = 0; i < team.pieces(); ++i) {
      const int piece = team.piece(i), offset = u32(position) % kBlockPositions;
      if (is_key) {
        u8* block = kv_block(shape, chore.sequence, layer_ordinal(shape, chore.weights, chore.layer),
                             index - shape.heads, position);
        const Eight value = piece_of(index + shape.kv_heads, piece);
        // FP8 would hide a NaN from the residual stream, which the host checks.
        if (shape.fp8_cache && !is_finite(total(head.even[i] + head.odd[i] + value.even + value.odd)))
          chore.residual[u64(token) * shape.stream_width()] = minus_infinity();
        store_piece(shape, block, false, offset, piece, to_piece(shape, head.even[i], head.odd[i]));
        store_piece(shape, block, true, offset, piece, to_piece(shape, value.even, value.odd));
      } else if (in_head(shape, piece)) {
        write(static_cast<T*>(chore.out) + (u64(token) * shape.heads + index) * width + 8 * piece,
              {head.even[i], head.odd[i]});
      }
    }
  });
}

template <class T>
MK_INLINE void recall(const auto& crew, const Chore& chore) {
  const Shape shape = crew.shape();
  const int pieces = shape.head_width() / 8;
  crew.each_thread(chore.count * shape.kv_heads * pieces, [&](int item) {
    const int piece = item % pieces, kv_head = item / pieces % shape.kv_heads;
    const int position = chore.start + item / pieces / shape.kv_heads;
    const u8* block =
        kv_block(shape, chore.sequence, layer_ordinal(shape, chore.weights, chore.layer), kv_head, position);
    MK_UNROLL
    for (int value = 0; value < 2; ++value) {
      const Words stored = load_piece(shape, block, value, u32(position) % kBlockPositions, piece);
      write(static_cast<T*>(value ? chore.values : chore.out) + u64(item) * 8, Eight::of(piece_to_bf16(shape, stored)));
    }
  });
}

MK_INLINE void keep_hidden_states(const auto& crew, const Chore& chore) {
  const Shape shape = crew.shape();
  const int quads = shape.stream_width() / 4;
  crew.each_thread(chore.count * quads, [&](int item) {
    keep_hidden(shape, chore.weights, chore.sequence, chore.start + item / quads, item % quads * 4,
                reinterpret_cast<const Quad*>(chore.residual)[item]);
  });
}

template <class T>
MK_INLINE void fuse_inputs(const auto& crew, const Chore& chore) {
  const Shape shape = crew.shape();
  crew.template each_squad<32>(2 * chore.count, [&](const auto& squad, int item) {
    const int token = item / 2;
    T* out = static_cast<T*>(chore.out) + u64(token) * shape.columns(kFuse);
    fuse_half(shape, chore.weights, chore.target, squad, static_cast<const int*>(chore.in)[token], chore.start + token,
              item % 2, [&](int column, Quad x) { write_four(out + column, x); });
  });
}

template <class T, class Crew>
MK_INLINE void run_chore_in(const Crew& crew, const Chore& chore) {
  if constexpr (Crew::kWidest.recurrent_layers > 0) {
    if (chore.kind == ChoreKind::kConvolve) return convolve<T>(crew, chore);
    if (chore.kind == ChoreKind::kGateHeads) return gate_heads<T>(crew, chore);
  }
  if constexpr (Crew::kWidest.fuses)
    if (chore.kind == ChoreKind::kFuse) return fuse_inputs<T>(crew, chore);
  switch (chore.kind) {
    case ChoreKind::kUnpack:
      return unpack<T>(crew, chore);
    case ChoreKind::kNorm:
      return add_and_norm<T>(crew, chore);
    case ChoreKind::kGate:
      return gate<T>(crew, chore);
    case ChoreKind::kRotate:
      return rotate<T>(crew, chore);
    case ChoreKind::kRecall:
      return recall<T>(crew, chore);
    default:
      return;
  }
}

template <class Crew>
MK_INLINE void run_chore(const Crew& crew, const Chore& chore) {
  if constexpr (Crew::kWidest.recurrent_layers > 0)
    if (chore.kind == ChoreKind::kRecur) return recur(crew, chore);
  if constexpr (Crew::kWidest.keeps_hidden)
    if (chore.kind == ChoreKind::kKeepHidden) return keep_hidden_states(crew, chore);
  chore.float32 ? run_chore_in<float>(crew, chore) : run_chore_in<u16>(crew, chore);
}

}  // namespace mk
