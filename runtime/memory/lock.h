// The runtime's lock. Its holder may need Python's, to rerun a compiled region, so no thread may
// keep that one while it waits for this.
//
// It can be taken again by its holder: a rerun allocates, and an allocation may evict.

#ifndef LOWTIDE_RUNTIME_MEMORY_LOCK_H_
#define LOWTIDE_RUNTIME_MEMORY_LOCK_H_

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "absl/functional/function_ref.h"

namespace lowtide::core {

class Lock {
 public:
  // Runs `wait` without the interpreter's lock. The Python module sets it as it loads.
  static void (*without_interpreter)(absl::FunctionRef<void()> wait);

  void lock() {
    if (try_lock()) return;
    without_interpreter([this] { mutex_.lock(); });
    Own();
  }

  bool try_lock() { return (mine() || mutex_.try_lock()) && Own(); }

  bool try_lock_for(std::chrono::milliseconds patience) {
    if (try_lock()) return true;
    bool taken = false;
    without_interpreter([&] { taken = mutex_.try_lock_for(patience); });
    return taken && Own();
  }

  void unlock() {
    if (--depth_ > 0) return;
    owner_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }

  bool mine() const { return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id(); }

 private:
  bool Own() {
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    return ++depth_ > 0;
  }

  std::timed_mutex mutex_;
  std::atomic<std::thread::id> owner_;  // A forked child's thread has its parent's id.
  int depth_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_LOCK_H_
