// A launch on the CPU: a thread for each worker.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "kernel/chore.h"

namespace mk::host {

// The instruction sets that the kernel is built for and this processor has, fastest first.
std::vector<std::string> cpu_targets();

void run_cpu_chore(const Chore& chore, const std::string& target, int threads);

class CpuRun {
 public:
  CpuRun(const Launch& launch, const std::string& target);
  ~CpuRun() { join(); }

  bool finished() const { return running_ == 0; }
  void join();

 private:
  Launch launch_;
  std::vector<float> scratch_;
  std::vector<std::thread> threads_;
  std::mutex joining_;
  std::atomic<int> running_ = 0;
};

}  // namespace mk::host
