// Each stage, stated plainly in double precision.
#pragma once

#include <algorithm>
#include <numeric>

#include "rig.h"

namespace mk::reference {

inline double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

inline int picked(const Rig& rig, int row, int layer, int pick) {
  return rig.routes[(rig.position(row) * kShape.layers + layer) * kShape.picks + pick];
}

// A stage's matrix times the input that the kernel gave it.
inline Vector product(Rig& rig, int row, int layer, Stage stage, int pick = 0, double bias_weight = 1) {
  const TestMatrix& matrix = rig.matrices[kShape.place(layer, stage)];
  const Vector x = rig.input(row, layer, stage, stage == kExpertDown ? pick : 0);
  const int first = is_stacked(stage) ? picked(rig, row, layer, pick) * kShape.outputs(stage) : 0;
  const double rms =
      reads_stream(stage) ? std::sqrt(rig.squares(row, layer, stage) / kShape.hidden + kShape.norm_epsilon) : 1;
  Vector y;
  for (int output = first; output < first + kShape.outputs(stage); ++output) {
    y.push_back(matrix.biases[output] * bias_weight);
    for (int column = 0; column < matrix.columns; ++column) y.back() += matrix.weight(output, column) * x[column] / rms;
  }
  return y;
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// From the logits that the kernel had, as it rounds them. The last is the shared expert's.
inline Vector expert_weights(Rig& rig, int row, int layer) {
  const Vector logits = rig.floats(row, layer, kRouterLogits, kShape.experts + 1);
  Vector weights;
  for (int pick = 0; pick < kShape.picks; ++pick)
    weights.push_back(std::exp(double(Bid::of(logits[picked(rig, row, layer, pick)], 0).logit())));
  const double mass = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= mass;
  weights.push_back(sigmoid(logits.back()));
  return weights;
}

inline Vector feed_forward(Rig& rig, int row, int layer) {
  Vector sum = product(rig, row, layer, kDown);
  if (!kHybrid) return sum;
  const Vector weights = expert_weights(rig, row, layer);
  for (double& element : sum) element *= weights.back();
  for (int pick = 0; pick < kShape.picks; ++pick)
    std::ranges::transform(sum, product(rig, row, layer, kExpertDown, pick, weights[pick]), sum.begin(), std::plus());
  return sum;
}

// The residual stream as norm number `norm` finds it.
inline Vector residual(Rig& rig, int row, int norm) {
  Vector x;
  for (int i = 0; i < kShape.stream_width(); ++i)
    x.push_back(low_bf16(rig.embedding[rig.token(row) * kShape.stream_width() + i]));
  for (int earlier = 0; earlier < norm; ++earlier) {
    const int layer = earlier / 2;
    const Vector y =
        earlier % 2 ? feed_forward(rig, row, layer) : product(rig, row, layer, recurs(layer) ? kDeltaOut : kOutput);
    for (size_t i = 0; i < x.size(); ++i) x[i] += y[i];
  }
  return x;
}

inline Vector gated(const Vector& y) {
  Vector result;
  for (size_t i = 0; i < y.size(); i += 4)
    for (int j = 0; j < 2; ++j) result.push_back(y[i + j] / (1 + std::exp(-y[i + j])) * y[i + j + 2]);
  return result;
}

// Head number `index` of the QKV projection's output.
inline Vector head(Rig& rig, int row, int layer, int index) {
  const Vector all = rig.input(row, layer, kAttention);
  return {all.begin() + index * kShape.head_width(), all.begin() + (index + 1) * kShape.head_width()};
}

inline Vector normed_and_turned(const Rig& rig, Vector x, int layer, int position, bool is_key) {
  const int half = kShape.head_width() / 2;
  const double rms = std::sqrt(dot(x, x) / kShape.head_dim + kShape.norm_epsilon);
  const float* gain = &rig.head_gains[(2 * layer + is_key) * 2 * half];
  const float* turn = &rig.turns[position * 2 * half];
  for (int i = 0; i < half; ++i) {
    const double a = x[2 * i] / rms * gain[i], b = x[2 * i + 1] / rms * gain[half + i];
    x[2 * i] = a * turn[i] - b * turn[half + i];
    x[2 * i + 1] = b * turn[i] + a * turn[half + i];
  }
  return x;
}

// Over the cache as the launch left it, this pass's entries included.
inline Vector attention(Rig& rig, int row, int layer) {
  const int position = rig.position(row);
  const int begin = rig.kinds[layer] == kWindowed ? std::max(0, position + 1 - kShape.window) : 0;
  Vector result;
  for (int index = 0; index < kShape.heads; ++index) {
    const int kv_head = index / (kShape.heads / kShape.kv_heads);
    Vector query = normed_and_turned(rig, head(rig, row, layer, index), layer, position, false);
    for (double& element : query) element = low_bf16(to_bf16(float(element * kShape.query_scale), 0));
    Vector sum(query.size());
    double mass = kShape.sinks ? std::exp(rig.sinks[layer * kShape.heads + index]) : 0;
    for (int past = begin; past <= position; ++past) {
      const double weight = std::exp(dot(query, rig.cached(layer, kv_head, past, false)));
      const Vector value = rig.cached(layer, kv_head, past, true);
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * value[i];
      mass += weight;
    }
    for (size_t i = 0; i < sum.size(); ++i) {
      const int gate = kShape.heads + 2 * kShape.kv_heads + index;
      result.push_back(sum[i] / mass * (kShape.gated_attention ? sigmoid(head(rig, row, layer, gate)[i]) : 1));
    }
  }
  return result;
}

// The first layer's heads at a row, from the state that the launch started with.
inline Vector recurrence(Rig& rig, int last_row) {
  const LayerState start(kShape, reinterpret_cast<u8*>(rig.first_state.data()), 0);
  const int keys = kShape.key_width(), values = kShape.value_width();
  const auto input = [&](int row, int channel) {
    return row < 0 ? start.input(rig.position(row))[channel] : rig.floats(row, 0, kHeads, channel + 1).back();
  };
  const auto convolved = [&](int row, int first, int count, bool to_unit_length) {
    Vector x(count);
    for (int i = 0; i < count; ++i) {
      for (int tap = 0; tap < kTaps; ++tap)
        x[i] += rig.taps[tap * kShape.delta_channels() + first + i] * input(row + 1 - kTaps + tap, first + i);
      x[i] *= sigmoid(x[i]);
    }
    const double length = to_unit_length ? std::sqrt(dot(x, x) + 1e-6) : 1;
    for (double& element : x) element /= length;
    return x;
  };
  Vector result;
  for (int head = 0; head < kShape.delta_heads; ++head) {
    const int group = head / (kShape.delta_heads / kShape.delta_key_heads),
              first_value = 2 * kShape.delta_key_heads * keys;
    Vector outputs;
    for (int i = 0; i < values; ++i) {
      const float* first = reinterpret_cast<const float*>(start.matrix(head)) + i * keys;
      Vector memory(first, first + keys);
      for (int row = 0; row <= last_row; ++row) {
        const Vector rates = rig.floats(row, 0, kRates, 2 * head + 2);
        const Vector key = convolved(row, (kShape.delta_key_heads + group) * keys, keys, true);
        const double step = std::log1p(std::exp(rates.back() + rig.decays[2 * head + 1]));
        for (double& element : memory) element *= std::exp(-rig.decays[2 * head] * step);
        const double delta = (convolved(row, first_value + head * values + i, 1, false)[0] - dot(memory, key)) *
                             sigmoid(rates[2 * head]);
        for (int j = 0; j < keys; ++j) memory[j] += delta * key[j];
      }
      outputs.push_back(dot(memory, convolved(last_row, group * keys, keys, true)) / std::sqrt(keys));
    }
    const double rms = std::sqrt(dot(outputs, outputs) / values + kShape.norm_epsilon);
    for (int i = 0; i < values; ++i) {
      const double gate = input(last_row, kShape.delta_channels() + head * values + i);
      result.push_back(outputs[i] / rms * rig.delta_gains[i] * gate * sigmoid(gate));
    }
  }
  return result;
}

inline Vector log_softmax(const float* logits, int count) {
  double mass = 0;
  for (int token = 0; token < count; ++token) mass += std::exp(double(logits[token]));
  Vector result;
  for (int token = 0; token < count; ++token) result.push_back(logits[token] - std::log(mass));
  return result;
}

// transformers' filters, by sorting, and then the kernel's own noise.
inline int sample(const float* logits, const Sampling& sampling, int position) {
  std::vector<std::pair<float, int>> ranked;
  for (int token = 0; token < sampling.choosable; ++token) {
    float score = logits[token];
    if (sampling.biases) score += sampling.biases[token];
    const u32 occurrences = sampling.occurrences[token], count = occurrences & ~kInPrompt;
    if (occurrences) score = score < 0 ? score * sampling.repetition_penalty : score / sampling.repetition_penalty;
    if (count) score -= madd(float(count), sampling.frequency_penalty, sampling.presence_penalty);
    ranked.emplace_back(sampling.temperature ? score / sampling.temperature : score, token);
  }
  std::sort(ranked.rbegin(), ranked.rend());
  const float peak = ranked[0].first;
  const auto keep_from = [&](float floor) { std::erase_if(ranked, [&](auto item) { return item.first < floor; }); };
  if (sampling.temperature) {
    if (sampling.top_k) keep_from(ranked[sampling.top_k - 1].first);
    double mass = 0, above = 0;
    for (auto [score, token] : ranked) mass += std::exp(double(score) - peak);
    size_t kept = 0;
    while (kept < ranked.size() && above < sampling.top_p * mass)
      above += std::exp(double(ranked[kept++].first) - peak);
    if (sampling.top_p < 1) ranked.resize(kept);
    keep_from(peak + sampling.log_min_p);
  }
  std::pair<float, int> best{-INFINITY, 0};
  for (auto [score, token] : ranked) {
    const float noise = sampling.temperature ? gumbel(noise_bits(sampling.seed, position, token)[token % 4]) : 0;
    best = std::max(best, {score + noise, -token});
  }
  return -best.second;
}

}  // namespace mk::reference
