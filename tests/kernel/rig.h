// A random model with the memory to launch it, and plain views of what a launch leaves behind.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "matrix.h"

namespace mk {

using Vector = std::vector<double>;
constexpr Shape kShape = model_shape();
constexpr int kTestPages = 4;

inline bool multiplies(Stage stage) { return kShape.has(stage) && stage != kAttention && stage != kRecurrence; }
inline bool recurs(int layer) { return kHybrid && layer == 0; }

class Rig {
 public:
  std::mt19937 random{1};
  std::vector<TestMatrix> matrices{size_t(kShape.matrices())};
  std::vector<Matrix> table{size_t(kShape.matrices())};
  std::vector<Span> plan;
  std::vector<u16> embedding = random_bf16(kShape.vocabulary * kShape.stream_width(), 1);
  std::vector<float> gains = random_floats((2 * kShape.layers + 1) * kShape.stream_width(), 1, 0.3);
  std::vector<float> head_gains = random_floats(kShape.layers * 2 * kShape.head_width(), 1.5, 0.3);
  std::vector<u32> kinds = {kHybrid ? kRecurrent : kFull, kWindowed}, ordinals = {0, !kHybrid};
  std::vector<float> sinks = random_floats(kShape.layers * kShape.heads, 1, 1);
  std::vector<float> taps = random_floats(kTaps * kShape.delta_channels(), 0, 0.7);
  std::vector<float> decays = random_floats(2 * kShape.delta_heads, 0.3, 0.05);
  std::vector<float> delta_gains = random_floats(kShape.value_width(), 1, 0.3);
  std::vector<Quad> state = std::vector<Quad>(LayerState::bytes(kShape) / sizeof(Quad));
  std::vector<Quad> first_state;
  std::vector<u32> routes = std::vector<u32>(kTestPages * kPagePositions * kShape.layers * kShape.picks);
  std::vector<float> turns = random_floats(kTestPages * kPagePositions * kShape.head_width(), 0, 0.7);
  std::vector<u16> cache = random_bf16(kTestPages * kShape.page_bytes() / 2, 1);
  std::vector<u32> occurrences = std::vector<u32>(kShape.outputs(kHead));
  std::vector<float> logits;
  std::vector<u32> reply;
  std::vector<u32> partials = std::vector<u32>(partial_at(kShape, kShape.layers, 0, 0), kEmpty);
  u32 alarm[2];
  Sampling sampling{
      .top_p = 1, .log_min_p = -INFINITY, .repetition_penalty = 1, .choosable = kShape.vocabulary, .logprobs = -1};
  Launch launch{};
  Request& request = launch.requests[0];

  Rig() {
    for (int place = 0; place < kShape.matrices(); ++place) {
      const Stage stage = kShape.stage_at(place);
      const bool other_mixer = stage < kRouter && (stage >= kDeltaIn) != recurs(place / kShape.layer_places());
      if (multiplies(stage) && !other_mixer) fill(place, stage);
    }
    for (int worker = 0; worker < kTestWorkers; ++worker) {
      for (int stage = 0; stage < kPlannedStages; ++stage) {
        const int tiles =
            multiplies(Stage(stage)) * kShape.tiles(Stage(stage)) * (stage == kExpertGateUp ? kShape.picks : 1);
        const int first = tiles * worker / kTestWorkers;
        plan.push_back({first, tiles * (worker + 1) / kTestWorkers - first});
      }
    }
    for (int page = 0; page < kTestPages; ++page)
      pages_[page] = reinterpret_cast<u8*>(cache.data()) + page * kShape.page_bytes();
    launch.workers = kTestWorkers;
    launch.timeout_us = 60'000'000;
  }

  // The prompt follows `start` cached positions. With max_tokens 0 the launch keeps the logits.
  void prepare(const std::vector<int>& prompt, int start, int max_tokens = 0, int max_rows = kMaxRows,
               const std::vector<int>& prediction = {}) {
    text_.assign(kGapLength, kGap);
    text_.insert(text_.end(), prediction.begin(), prediction.end());
    text_.resize(text_.size() + kGapLength + start, kGap);
    const int tokens_at = text_.size() - start, length = start + prompt.size();
    text_.insert(text_.end(), prompt.begin(), prompt.end());
    text_.resize(text_.size() + max_tokens);
    mailboxes_.assign(Mailboxes(kShape).total_words(), kEmpty);
    ballots_.assign(kBallotBoxes * kTestWorkers * kBallotWords, kEmpty);
    reply.assign(max_tokens * sampling.reply_words() + 1, kEmpty);
    logits.assign(prompt.size() * kShape.outputs(kHead), NAN);
    alarm[0] = alarm[1] = kEmpty;
    const Weights weights{.matrices = table.data(),
                          .plan = plan.data(),
                          .embedding = embedding.data(),
                          .gains = gains.data(),
                          .layer_kinds = kinds.data(),
                          .layer_ordinals = ordinals.data(),
                          .head_gains = head_gains.data(),
                          .sinks = sinks.data(),
                          .taps = taps.data(),
                          .decays = decays.data(),
                          .delta_gains = delta_gains.data()};
    launch.instances[kTarget] = {kShape,           weights,        mailboxes_.data(), partials.data(),
                                 residual_.data(), addend_.data(), reordered_.data()};
    launch.workspace = {ballots_.data(), &alarm[0],   &alarm[1], &scores_[kShape.outputs(kHead)],
                        scores_.data(),  &experience_};
    request = {.sequences = {{pages_, turns.data()}},
               .states = {{reinterpret_cast<u8*>(state.data())}},
               .sampling = sampling,
               .text = text_.data(),
               .tokens_at = tokens_at,
               .length = length,
               .end = length + max_tokens,
               .computed = {start},
               .speculates = !prediction.empty(),
               .logits = max_tokens ? nullptr : logits.data(),
               .logits_from = start,
               .routes = routes.data(),
               .reply = reply.data(),
               .progress = progress_};
    launch.request_count = 1, launch.max_rows = max_rows, launch.yield = &yield_;
  }

  int position(int row) const { return request.computed[kTarget] + row; }
  int token(int row) const { return request.text[request.tokens_at + position(row)]; }

  void run() {
    run_workers(launch, [](Worker& worker) { run_requests(worker); });
  }

  Mailboxes first_pass_boxes() { return Mailboxes(kShape, mailboxes_.data(), 0); }

  // A recurrent state that stands at this position, with random contents.
  void start_state_at(int position) {
    const LayerState layer = layer_state();
    std::ranges::copy(random_floats(4 * state.size(), 0, 0.5), state[0].at);
    for (int head = 0; head < kShape.delta_heads; ++head)
      *layer.position(head) = bit_cast<Quad>(Words{{u32(position)}});
    first_state = state;
  }
  LayerState layer_state() { return LayerState(kShape, reinterpret_cast<u8*>(state.data()), 0); }

  Vector floats(int row, int layer, Box box, int count) {
    const float* values = reinterpret_cast<const float*>(first_pass_boxes().box(row, layer, box));
    return {values, values + count};
  }

  // What a stage received in the first pass, without the input scale.
  Vector input(int row, int layer, Stage stage, int pick = 0) {
    const u32* box = first_pass_boxes().input(row, layer, stage) + pick * kShape.columns(stage) / 2;
    const double scale = stage == kAttention ? 1 : kInputScale;
    Vector values;
    for (int i = 0; i < (stage == kAttention ? kShape.outputs(kQkv) : kShape.columns(stage)) / 2; ++i)
      values.insert(values.end(), {low_bf16(box[i]) / scale, high_bf16(box[i]) / scale});
    return values;
  }

  double squares(int row, int layer, Stage stage) {
    const u32* words = first_pass_boxes().input(row, layer, stage) + Mailboxes::squares_at(kShape);
    double sum = 0;
    for (int tile = 0; tile < kShape.stream_width() / kTileOutputs; ++tile) sum += bit_cast<float>(words[tile]);
    return sum;
  }

  Vector cached(int layer, int kv_head, int position, bool value) const {
    const int page_blocks = kPagePositions / kBlockPositions;
    const int block =
        (ordinals[layer] * kShape.kv_heads + kv_head) * page_blocks + position % kPagePositions / kBlockPositions;
    const u16* at = &cache[(position / kPagePositions * kShape.page_bytes() + block * kShape.block_bytes()) / 2];
    Vector values;
    for (int i = 0; i < kShape.head_width(); ++i)
      values.push_back(low_bf16(at[cache_index(value, position % kBlockPositions, i)]));
    return values;
  }

  std::vector<float> random_floats(size_t count, float mean, float deviation) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>(mean, deviation)(random);
    return values;
  }

  std::vector<u16> random_bf16(size_t count, float deviation) {
    std::vector<u16> bits;
    for (float value : random_floats(count, 0, deviation)) bits.push_back(u16(to_bf16(value, 0)));
    return bits;
  }

 private:
  // Layer 0 and the head are packed, and layer 1 has the two plain formats. Or the quantised formats take turns.
  void fill(int place, Stage stage) {
    TestMatrix& matrix = matrices[place];
    matrix.columns = kShape.columns(stage);
    if (place / kShape.layer_places() == 1) matrix.format = place % 2 ? Format::kBf16 : Format::kFloat16;
    matrix.biases = random_floats(kShape.outputs(stage) * (is_stacked(stage) ? kShape.experts : 1), 0, 0.3);
    matrix.bits = random_bf16(matrix.biases.size() * matrix.columns, 1 / std::sqrt(matrix.columns));
    // Outliers, which in several experts fall on the same output.
    for (size_t i = 0; is_stacked(stage) && i < matrix.biases.size(); i += 32)
      matrix.bits[i * matrix.columns + i % 7] = 0x3000;
    if (matrix.format == Format::kFloat16)
      for (u16& bits : matrix.bits) bits = (random() & 0x83ff) | random() % 13 << 10;
    if (kShape.formats >> int(Format::kInt4) & 1)
      matrix.quantise(Format(int(Format::kFp8) + (place + place / 5) % 5),
                      stage != kDown && !is_stacked(stage) && place % 2 == 0, random);
    table[place] = matrix.pack();
  }

  std::vector<u32> text_;
  std::vector<u32> mailboxes_;
  std::vector<u32> ballots_;
  std::vector<float> scores_ = std::vector<float>((kMaxRows + 1) * kShape.outputs(kHead));
  std::vector<Quad> addend_ = std::vector<Quad>(kMaxRows * kShape.stream_width() / 4);
  std::vector<Quad> residual_ = std::vector<Quad>(kMaxRows * kShape.stream_width() / 4);
  std::vector<u32> reordered_ = std::vector<u32>(kTestWorkers * kMaxRows * Mailboxes::widest_input(kShape));
  u8* pages_[kTestPages];
  u32 yield_ = kEmpty;
  u32 progress_[kRoles];
  Experience experience_{0, 0, false};
};

}  // namespace mk
