// Each stage, stated plainly in double precision.
#pragma once

#include <algorithm>
#include <numeric>

#include "rig.h"

namespace mk::reference {

inline double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// A stage's matrix times the input that the kernel gave it.
inline Vector product(Rig& rig, int row, int layer, Stage stage) {
  const TestMatrix& matrix = rig.matrices[kShape.place(layer, stage)];
  const Vector x = rig.input(row, layer, stage);
  const double rms =
      reads_stream(stage) ? std::sqrt(rig.squares(row, layer, stage) / kShape.hidden + kShape.norm_epsilon) : 1;
  Vector y(matrix.biases.begin(), matrix.biases.end());
  for (size_t output = 0; output < y.size(); ++output)
    for (int column = 0; column < matrix.columns; ++column)
      y[output] += matrix.weight(output, column) * x[column] / rms;
  return y;
}

// The residual stream as norm number `norm` finds it.
inline Vector residual(Rig& rig, int row, int norm) {
  Vector x;
  for (int i = 0; i < kShape.stream_width(); ++i)
    x.push_back(low_bf16(rig.embedding[rig.token(row) * kShape.stream_width() + i]));
  for (int earlier = 0; earlier < norm; ++earlier) {
    const Vector y = product(rig, row, earlier / 2, earlier % 2 ? kDown : kOutput);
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
  const int begin = rig.windowed[layer] ? std::max(0, position + 1 - kShape.window) : 0;
  Vector result;
  for (int index = 0; index < kShape.heads; ++index) {
    const int kv_head = index / (kShape.heads / kShape.kv_heads);
    Vector query = normed_and_turned(rig, head(rig, row, layer, index), layer, position, false);
    for (double& element : query) element = low_bf16(to_bf16(float(element * kShape.query_scale), 0));
    Vector sum(query.size());
    double mass = 0;
    for (int past = begin; past <= position; ++past) {
      const double weight = std::exp(dot(query, rig.cached(layer, kv_head, past, false)));
      const Vector value = rig.cached(layer, kv_head, past, true);
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * value[i];
      mass += weight;
    }
    for (double element : sum) result.push_back(element / mass);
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
