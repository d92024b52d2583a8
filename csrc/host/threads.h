// Runs a function on several threads.
#pragma once

#include <future>
#include <vector>

namespace mk::host {

// Calls body(0) to body(count - 1) side by side, and passes on an exception from any of them.
template <class Body>
void in_parallel(int count, Body body) {
  std::vector<std::future<void>> others;
  for (int index = 1; index < count; ++index) others.push_back(std::async(std::launch::async, body, index));
  body(0);
  for (auto& other : others) other.get();
}

}  // namespace mk::host
