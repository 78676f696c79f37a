// The parts of Follower that its source files share.

#ifndef LOWTIDE_RUNTIME_FOLLOWER_STATE_H_
#define LOWTIDE_RUNTIME_FOLLOWER_STATE_H_

#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/follower.h"

namespace lowtide::core {

struct Follower::Step {
  StepOptions options;
  std::optional<PlanRunner> plan;
  StepStats stats;
  Phase phase = Phase::kForward;
  uint64_t phase_range = 0;
  bool owning = true;
  bool watched = false;            // An observer wants to hear of every op.
  bool skims = false;              // See follower_skim.cc.
  std::vector<Slot*> deferred;     // Null where one has been claimed or discarded.
  std::vector<TrackedPtr> pinned;  // Inputs of compiled regions that no plan covers.
  int64_t swapped_before = 0;
  int64_t recomputed_before = 0;
};

struct Follower::PendingOp {
  struct Write {
    at::Tensor tensor;
    TrackedPtr before;  // Null for an `out=` tensor that has no bytes yet.
  };

  CallSizes call;
  absl::InlinedVector<c10::IValue, 12> arguments;  // If they may be needed after the kernel.
  absl::InlinedVector<TrackedPtr, 4> inputs;
  absl::InlinedVector<Write, 1> writes;
  absl::InlinedVector<SeenOp::Output, 3> outputs;
  std::shared_ptr<Recipe> recipe;
  bool all_plain = true;
  bool other_stream = false;
  bool needs_recipe = true;
  bool overwrites = false;  // Even if it is skimmed, and so has no `writes`.
  OpId planned;
  // For an op that tries kernels with whatever workspace it can get.
  std::optional<int64_t> room_bytes;
  int64_t start_bytes = 0;
  Observer* observer = nullptr;
};

// The host's time inside the runtime: under its lock, with its own ops unseen.
class Follower::Session {
 public:
  explicit Session(Follower& follower) : follower_(follower), lock_(follower.mutex_) {
    if (follower_.session_depth_++ > 0) return;
    follower_.observer().OnEnter();
    follower_.DrainDiscarded();
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (follower_.session_depth_ == 1) {
      follower_.DrainDiscarded();
      follower_.observer().OnLeave();
    }
    --follower_.session_depth_;
  }

 private:
  Follower& follower_;
  std::scoped_lock<Lock> lock_;
  Unintercepted unseen_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_FOLLOWER_STATE_H_
