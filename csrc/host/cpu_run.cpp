#include "host/cpu_run.h"

#include <stdexcept>

#include "platform/cpu/scratch.h"

namespace mk {

// platform/cpu/entry.cpp defines these.
#define DECLARE_TARGET(name)                                        \
  namespace name {                                                  \
  void run_worker(const Launch& launch, int index, float* scratch); \
  void run_gang(const Chore& chore, int index, int count);          \
  }
DECLARE_TARGET(baseline)
DECLARE_TARGET(avx2)
DECLARE_TARGET(avx512)
DECLARE_TARGET(avx512_bf16)

namespace host {
namespace {

struct Target {
  std::string name;
  decltype(baseline::run_worker)* run_worker;
  decltype(baseline::run_gang)* run_gang;
};

std::vector<Target> usable_targets() {
  std::vector<Target> targets;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16"))
    targets.push_back({"avx512_bf16", avx512_bf16::run_worker, avx512_bf16::run_gang});
  if (has_avx512) targets.push_back({"avx512", avx512::run_worker, avx512::run_gang});
  if (has_avx2) targets.push_back({"avx2", avx2::run_worker, avx2::run_gang});
#endif
  targets.push_back({"baseline", baseline::run_worker, baseline::run_gang});
  return targets;
}

Target find_target(const std::string& name) {
  for (const Target& target : usable_targets())
    if (target.name == name) return target;
  throw std::invalid_argument("this processor cannot run the " + name + " kernel");
}

}  // namespace

void run_cpu_chore(const Chore& chore, const std::string& target, int threads) {
  const auto run = find_target(target).run_gang;
  // These are PyTorch's own threads. They spin between its products, and would take the cores from any others.
#pragma omp parallel for num_threads(threads)
  for (int index = 0; index < threads; ++index) run(chore, index, threads);
}

std::vector<std::string> cpu_targets() {
  std::vector<std::string> names;
  for (const Target& target : usable_targets()) names.push_back(target.name);
  return names;
}

CpuRun::CpuRun(const Launch& launch, const std::string& target)
    : launch_(launch), scratch_(u64(launch.workers) * cpu::scratch_floats(launch)) {
  const auto run = find_target(target).run_worker;
  try {
    for (int index = 0; index < launch.workers; ++index) {
      ++running_;
      threads_.emplace_back([this, run, index] {
        run(launch_, index, &scratch_[u64(index) * cpu::scratch_floats(launch_)]);
        --running_;
      });
    }
  } catch (...) {
    // The workers that did start would wait for those that did not.
    __atomic_store_n(launch.workspace.abort, 0, __ATOMIC_RELEASE);
    join();
    throw;
  }
}

void CpuRun::join() {
  const std::lock_guard lock(joining_);
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

}  // namespace host
}  // namespace mk
