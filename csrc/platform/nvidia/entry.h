// The kernel on NVIDIA: one block for each multiprocessor, launched cooperatively.
#pragma once

#include "platform/nvidia/crew.h"
#include "platform/nvidia/project_picked.h"
#include "platform/nvidia/reader.h"

#include "kernel/prefill.h"
#include "kernel/step.h"

namespace mk {

// Sets up the block, streams its weights, and runs `consume` on the consumer warps.
template <class Consume>
MK_INLINE void run_block(const Launch& launch, Consume consume) {
  Shared& s = shared();
  const int thread = thread_index();
  MK_UNROLL
  for (int role = 0; role < kModels; ++role) {
    const Weights& weights = launch.instances[role].weights;
    for (int i = thread; i <= head_place(Role(role)); i += kBlockThreads)
      matrix_at(Role(role), i) = weights.matrices[i];
    if (thread <= kHead) s.spans[role][thread] = weights.plan[block_index() * (kHead + 1) + thread];
  }
  if (thread == 0) {
    s.finished = 0;
    s.announced = 0;
    for (volatile u32& notice : s.notices) notice = 0;
    barrier_init(&s.outliers_wanted, 1);
    barrier_init(&s.outliers_ready, 1);
    if (kHasExperts) barrier_init(&s.routed, 1);
  }
  if (thread < kSlots) {
    barrier_init(&s.full[thread], tuning().bulk_copies ? 1 : kLanes);
    barrier_init(&s.empty[thread], kWarps);
    if constexpr (tuning().bulk_copies) fence_copies();
  }
  sync_block();

  if (u32(thread - kThreads) < (tuning().bulk_copies ? 1 : kLanes)) stream_weights(launch, thread - kThreads);
  if (kHasOutliers && thread >= kThreads + kLanes) multiply_outliers(launch, thread % kLanes);
  if (thread >= kThreads) return;
  Worker worker(launch);
  consume(worker);
  worker.synchronize();
  if (thread == 0) s.finished = 1;
}

}  // namespace mk

MK_KERNEL(mk::kBlockThreads, 1) monokernel(const MK_KERNEL_ARGUMENT mk::Launch launch) {
  mk::run_block(launch, mk::run_requests);
}

MK_KERNEL(mk::kCrewThreads, mk::kCrewBlocks - mk::kRecurs) monokernel_chore(const MK_KERNEL_ARGUMENT mk::Chore chore) {
  if constexpr (mk::kMayHaveDraft)
    if (chore.role == mk::kDraft) return mk::run_chore(mk::Crew<mk::kDraft>(), chore);
  mk::run_chore(mk::Crew<mk::kTarget>(), chore);
}
