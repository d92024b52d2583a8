// The host's end of Request::reply.
#pragma once

#include <chrono>

#include "platform/cpu/verbs.h"

namespace mk::host {

// Waits up to `patience` for a word to be written, and says whether it was. A CPU launch wakes its listener. A GPU
// cannot, so the listener polls: closely at first, when the next token is due, then with naps.
inline bool await_word(const u32* word, bool polls, std::chrono::microseconds patience) {
  using namespace std::chrono;
  const auto start = steady_clock::now();
  while (peek(word) == kEmpty) {
    const auto waited = steady_clock::now() - start;
    if (waited >= patience) return false;
    if (polls && waited < 5ms) {
      sched_yield();
      continue;
    }
    const long nap = duration_cast<std::chrono::nanoseconds>(polls ? 50us : patience).count();
    const timespec limit{nap / 1'000'000'000, nap % 1'000'000'000};
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, kEmpty, &limit, nullptr, 0);
  }
  return true;
}

}  // namespace mk::host
