// Appended to the product's generated source, this makes it a library that tests/emulator.py can launch.
#pragma once

#include <cstdio>

constexpr int kComplaintBytes = 256;

extern "C" void emulate(const mk::Launches* launches, mk::u64 seed, char* complaint) {
  const emulator::Grid grid{mk::tuning().local_ranks * launches->at[0].workers, mk::kBlockThreads, mk::kLanes,
                            mk::tuning().shared_bytes, seed};
  std::snprintf(complaint, kComplaintBytes, "%s", emulator::run(grid, [&] { monokernel(*launches); }).c_str());
}

extern "C" void emulate_chore(const mk::Chore* chore, mk::u64 seed, char* complaint) {
  const emulator::Grid grid{2, mk::kCrewThreads, mk::kLanes, 0, seed};
  std::snprintf(complaint, kComplaintBytes, "%s", emulator::run(grid, [&] { monokernel_chore(*chore); }).c_str());
}
