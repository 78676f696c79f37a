// How many forward and backward passes a training loop makes for each update of its weights.
//
// A step is all of them, with the optimizer's work. Until their number is known, each pass is one.
// A profile has the first three passes and the last, and the third stands for those between.

#ifndef LOWTIDE_GOVERN_RHYTHM_H_
#define LOWTIDE_GOVERN_RHYTHM_H_

#include <optional>

#include "runtime/step_stats.h"

namespace lowtide::core {

class Rhythm {
 public:
  // Whether a pass that begins now belongs to the open step.
  bool GoesOn(const StepStats& step) const;

  struct Pass {
    bool profiled = true;
    std::optional<int> planned = std::nullopt;  // Which of a plan's passes it is, if that is known.
  };
  Pass BeginPass(const StepStats& step, int planned_passes);

  // Returns whether steps will have another number of passes from now on.
  bool EndStep(const StepStats& step);

  int passes() const { return expected_; }

 private:
  int expected_ = 0;      // 0 if not known.
  int last_counted_ = 0;  // For the last update.
  int before_step_ = 0;   // Since the last update.
  int in_step_ = 0;       // As the running pass began.
};

}  // namespace lowtide::core

#endif  // LOWTIDE_GOVERN_RHYTHM_H_
