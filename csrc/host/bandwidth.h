// A plain read of memory, for the benchmark's ceiling.
#pragma once

#include <atomic>

#include "host/threads.h"
#include "kernel/base.h"

namespace mk::host {

// One load a cache line brings in all of it, and leaves the memory system as the only limit.
inline u32 read_memory(const u8* data, u64 bytes, int threads) {
  std::atomic<u32> sum = 0;
  in_parallel(threads, [&](int thread) {
    u32 own = 0;
    for (u64 at = bytes / threads * thread, end = at + bytes / threads; at < end; at += 64) {
      __builtin_prefetch(data + at + 3072);
      own += data[at];
    }
    sum += own;
  });
  return sum;
}

}  // namespace mk::host
