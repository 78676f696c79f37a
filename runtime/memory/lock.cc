#include "runtime/memory/lock.h"

namespace lowtide::core {

void (*Lock::without_interpreter)(absl::FunctionRef<void()>) = [](auto wait) { wait(); };

}  // namespace lowtide::core
