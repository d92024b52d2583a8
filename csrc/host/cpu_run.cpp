#include "host/cpu_run.h"

#include <stdexcept>

#include "platform/cpu/scratch.h"

namespace mk {

using RunWorker = void(const Launch& launch, int index, Quad* scratch);

// platform/cpu/entry.cpp defines these.
namespace baseline {
RunWorker run_worker;
}
namespace avx2 {
RunWorker run_worker;
}
namespace avx512 {
RunWorker run_worker;
}

namespace host {
namespace {

std::vector<std::pair<std::string, RunWorker*>> usable_targets() {
  std::vector<std::pair<std::string, RunWorker*>> targets;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    targets.emplace_back("avx512", avx512::run_worker);
  if (has_avx2) targets.emplace_back("avx2", avx2::run_worker);
#endif
  targets.emplace_back("baseline", baseline::run_worker);
  return targets;
}

RunWorker* find_target(const std::string& wanted) {
  for (const auto& [name, run] : usable_targets())
    if (name == wanted) return run;
  throw std::invalid_argument("this processor cannot run the " + wanted + " kernel");
}

}  // namespace

std::vector<std::string> cpu_targets() {
  std::vector<std::string> names;
  for (const auto& target : usable_targets()) names.push_back(target.first);
  return names;
}

CpuRun::CpuRun(const Launch& launch, const std::string& target)
    : launch_(launch), scratch_(u64(launch.workers) * cpu::scratch_quads(launch.shape)) {
  RunWorker* run = find_target(target);
  try {
    for (int index = 0; index < launch.workers; ++index) {
      ++running_;
      threads_.emplace_back([this, run, index] {
        run(launch_, index, &scratch_[u64(index) * cpu::scratch_quads(launch_.shape)]);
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
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

}  // namespace host
}  // namespace mk
