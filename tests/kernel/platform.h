// The tests' model shape, and a way to run workers on the platform under test.
#pragma once

#include <stdexcept>

#include "host/pack.h"
#include "kernel/launch.h"

#ifndef MK_TEST_FORMATS
#define MK_TEST_FORMATS 0b111
#endif

#ifndef MK_TEST_HYBRID
#define MK_TEST_HYBRID false
#endif

namespace mk {

// A hybrid's first layer is recurrent, and both have experts beside a shared one.
constexpr bool kHybrid = MK_TEST_HYBRID;

// No size fits a tile, a unit or a slot, and every optional stage is on.
constexpr Shape model_shape(Role = kTarget) {
  return {.layers = 2,
          .hidden = 80,
          .ffn = kHybrid ? 70 : 1100,
          .heads = 6,
          .kv_heads = 2,
          .head_dim = 24,
          .vocabulary = 333,
          .window = 300,
          .splits = 2,
          .experts = kHybrid * 41,
          .picks = kHybrid * 5,
          .expert_ffn = kHybrid * 20,
          .recurrent_layers = kHybrid,
          .delta_key_heads = 2,
          .delta_heads = 4,
          .delta_key_dim = 40,
          .delta_value_dim = 24,
          .norm_epsilon = 1e-5f,
          .query_scale = 0.2f,
          .qk_norm = true,
          .gated_attention = kHybrid,
          .sinks = kHybrid,
          .renormalises = true,
          .biased = true,
          .float16_embedding = false,
          .fp8_cache = false,
          .shuffled = true,
          .formats = MK_TEST_FORMATS};
}
constexpr int kTestWorkers = 3;

inline int copy_delay = 2;  // for the emulator

}  // namespace mk

// MK_TEST_GPU is 90 or 80 for NVIDIA, or 942 for AMD.
#ifdef MK_TEST_GPU

#include "platform/gpu/tuning.h"

namespace mk {
constexpr Tuning tuning() {
  return {.shared_bytes = (MK_TEST_GPU == 90   ? 227
                           : MK_TEST_GPU == 80 ? 99
                                               : 64) *
                          1024,
          .l2_bytes = 1 << 20,
          .bulk_copies = MK_TEST_GPU == 90,
          .bytes_per_cycle = 13,
          .in_flight_bytes = 48 * 1024,
          .chiplets = 1,
          .residual_tiles = 3,
          .draft = false};
}
}  // namespace mk

#if MK_TEST_GPU == 942
#include "platform/amd/entry.h"
constexpr mk::host::Layout kLayout{mk::amd::code_position, mk::amd::note_position};
#else
#include "platform/nvidia/entry.h"
constexpr mk::host::Layout kLayout{mk::nvidia::code_position, mk::nvidia::note_position};
#endif

inline size_t cache_index(bool value, int position, int element) {
  return mk::piece_offset(mk::model_shape(), value, position, element / 8) / 2 + element % 8;
}

inline void run_workers(const mk::Launch& launch, const std::function<void(mk::Worker&)>& body) {
  static mk::u64 seed = 0;
  const emulator::Grid grid{launch.workers, mk::kBlockThreads, mk::kLanes, mk::tuning().shared_bytes,
                            ++seed,         mk::copy_delay};
  const std::string complaint = emulator::run(grid, [&] { mk::run_block(launch, body); });
  if (!complaint.empty()) throw std::runtime_error(complaint);
}

#else

#define MK_TARGET baseline
#ifndef MK_FORMATS
#define MK_FORMATS MK_TEST_FORMATS
#endif
#ifndef MK_VECTOR_BYTES
#define MK_VECTOR_BYTES 16
#endif
#include <functional>

#include "host/threads.h"
#include "platform/cpu/layout.h"
#include "platform/cpu/reader.h"

#include "kernel/step.h"

namespace mk {
constexpr host::Layout kLayout{cpu::code_position, cpu::note_position};
}

inline size_t cache_index(bool value, int position, int element) {
  return 2 * mk::cpu::entry_position(mk::model_shape().cache_width(), value, position, element / 2) + element % 2;
}

inline void run_workers(const mk::Launch& launch, const std::function<void(mk::Worker&)>& body) {
  mk::host::in_parallel(launch.workers, [&](int index) {
    std::vector<float> scratch(mk::cpu::scratch_floats(launch));
    mk::Worker worker(launch, index, scratch.data());
    body(worker);
  });
}

#endif
