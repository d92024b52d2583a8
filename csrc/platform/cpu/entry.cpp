// The kernel for one instruction set. CMakeLists.txt builds this once for each.
#include "platform/cpu/worker.h"

#include "kernel/step.h"

namespace mk {
inline namespace MK_TARGET {

void run_worker(const Launch& launch, int index, Quad* scratch) {
  Worker worker(launch, index, scratch);
  run_request(worker);
}

}  // namespace MK_TARGET
}  // namespace mk
