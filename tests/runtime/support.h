// What the runtime's tests share: the device under test, and ways to bring out its races.

#ifndef LOWTIDE_TESTS_RUNTIME_SUPPORT_H_
#define LOWTIDE_TESTS_RUNTIME_SUPPORT_H_

#include <c10/core/Device.h>

#include <memory>

#include "profiler/subject.h"
#include "runtime/memory/link.h"

namespace lowtide::core {

// From $LOWTIDE_TEST_DEVICE.
c10::Device TestDevice();
Subject OnTestDevice();

// Fails the test unless the pager's invariants hold.
void CheckPager();

// For the life of this, a CPU is the worst GPU that could be: a copy fills its target with junk at
// once, and is made only when something waits for it. Freed memory is filled with junk too.
class LateCopies {
 public:
  LateCopies();
  LateCopies(const LateCopies&) = delete;
  LateCopies& operator=(const LateCopies&) = delete;
  ~LateCopies();

  // With this, nothing waits, as if the pager had forgotten to.
  static inline bool forgetful = false;

 private:
  std::unique_ptr<Link> own_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_RUNTIME_SUPPORT_H_
