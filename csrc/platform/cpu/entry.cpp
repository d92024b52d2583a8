// The kernel for one instruction set. CMakeLists.txt builds this once for each.
#include <fenv.h>

#include "platform/cpu/crew.h"
#include "platform/cpu/reader.h"

#include "kernel/prefill.h"
#include "kernel/step.h"

namespace mk {
inline namespace MK_TARGET {

// torch.set_flush_denormal() must not zero FP8's smallest weights.
class DefaultArithmetic {
 public:
  DefaultArithmetic() { fegetenv(&saved_), fesetenv(FE_DFL_ENV); }
  ~DefaultArithmetic() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
};

void run_worker(const Launch& launch, int index, float* scratch) {
  const DefaultArithmetic arithmetic;
  Worker worker(launch, index, scratch);
  run_requests(worker);
}

void run_gang(const Chore& chore, int index, int count) {
  const DefaultArithmetic arithmetic;
  run_chore(Crew(chore.shape, index, count), chore);
}

}  // namespace MK_TARGET
}  // namespace mk
