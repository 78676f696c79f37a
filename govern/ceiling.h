// Learns how much a GPU's allocator can hold, when its cap is close above the budget.
//
// A budget counts live tensors, but the cap is on those and the gaps between them. An allocator
// that reaches it flushes: it waits for the device, and gives back all that it had cached. If that
// is not enough, it is out of memory.

#ifndef LOWTIDE_GOVERN_CEILING_H_
#define LOWTIDE_GOVERN_CEILING_H_

#include <cstdint>
#include <limits>
#include <optional>

#include "absl/functional/function_ref.h"
#include "runtime/memory/backend.h"
#include "runtime/step_stats.h"

namespace lowtide::core {

class Ceiling {
 public:
  // The predicted time of a step at that peak, if a plan reaches it.
  using SecondsAt = absl::FunctionRef<std::optional<double>(int64_t bytes)>;

  explicit Ceiling(Backend& backend) : backend_(backend), flushes_before_(backend.Flushes()) {}

  // Readies the allocator for a budget, if that is close to its cap.
  void Expect(int64_t budget_bytes);

  // The most that is worth planning for.
  int64_t bytes() const { return bytes_; }

  void BeginStep();
  void EndStep(const StepStats& step, SecondsAt seconds_at);

 private:
  Backend& backend_;
  int64_t bytes_ = std::numeric_limits<int64_t>::max();
  int64_t expected_bytes_ = 0;
  int64_t flushes_before_;
  int flushing_steps_ = 0;        // In a row.
  int64_t accepted_flushes_ = 0;  // So many a step have been found cheaper than a lower ceiling.
};

}  // namespace lowtide::core

#endif  // LOWTIDE_GOVERN_CEILING_H_
