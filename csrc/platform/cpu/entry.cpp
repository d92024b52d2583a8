// The kernel for one instruction set. CMakeLists.txt builds this once for each.
#include "platform/cpu/crew.h"
#include "platform/cpu/reader.h"

#include "kernel/prefill.h"
#include "kernel/step.h"

namespace mk {
inline namespace MK_TARGET {

void run_worker(const Launch& launch, int index, float* scratch) {
  Worker worker(launch, index, scratch);
  run_requests(worker);
}

void run_gang(const Chore& chore, int index, int count) { run_chore(Crew(chore.shape, index, count), chore); }

}  // namespace MK_TARGET
}  // namespace mk
