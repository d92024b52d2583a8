// Appended to the product's generated source, this makes it a library that tests/emulator.py can launch.
#pragma once

#include <cstdio>

extern "C" void emulate(const mk::Launch* launch, mk::u64 seed, char* complaint, int capacity) {
  const emulator::Grid grid{launch->workers, mk::kBlockThreads, mk::tuning().shared_bytes, seed};
  std::snprintf(complaint, capacity, "%s", emulator::run(grid, [&] { monokernel(*launch); }).c_str());
}
