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
  StepStats stats;
  Phase phase = Phase::kForward;
  uint64_t phase_range = 0;
  bool watched = false;  // An observer wants to hear of every op.
  // Ops that the plan has no use for get no recipes, and what they make gets no buffers. If room is
  // short after all, that can still be swapped.
  bool skims = false;
  // It does get them from ops that take this much: paging needs all, and a loss by rows its logits.
  int64_t least_wired_bytes = kNoLimit;
  bool has_unwired = false;  // The program may have taken such a tensor's address unseen.
  bool op_running = false;
  int64_t idle_saves = 0;  // That the plan has no use for. Most are left to autograd.
  int64_t pass_ops = 0;
  std::vector<TrackedPtr> pinned;  // Inputs of compiled regions that no plan covers.

  // On the pager's clock.
  int64_t stale_until = 0;
  int64_t backward_since = kNoLimit;

  Pager::Traffic traffic_before;
  int64_t recomputed_before = 0;
  int64_t slowest_op_bytes = 0;

  bool skimming() const { return skims && !watched; }
  void CountOp(bool tracked, bool unwired) {
    ++stats.ops;
    ++pass_ops;
    stats.skimmed_ops += tracked ? 0 : 1;
    has_unwired |= unwired;
  }
};

// One tensor that autograd has saved. It has a claim on a value, or else it keeps the tensor.
struct Follower::Save {
  Claim claim;
  TrackedPtr pinned;  // For a snapshot.
  View view;
  at::Tensor kept;
  c10::VariableVersion version_counter;
  // Autograd would have kept this very tensor, unless it is the saving node's output.
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> original;
  std::list<Save*>::iterator position;
  int64_t pass = -1;
  bool skimmed = false;  // It could have had a claim.
};

// What this thread's kernel, if it is running one, asks of its allocations.
struct KernelContext {
  bool observed = false;
  Shortage shortage = Shortage::kSpill;

  static thread_local KernelContext current;
};
inline thread_local KernelContext KernelContext::current;

// Keeps the time of making room out of that of the kernel which is being timed, if one is.
class Interruption {
 public:
  explicit Interruption(Observer& observer)
      : observer_(KernelContext::current.observed ? &observer : nullptr) {
    if (observer_ != nullptr) observer_->OnInterrupted();
  }
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() {
    if (observer_ != nullptr) observer_->OnResumed();
  }

 private:
  Observer* observer_;
};

// This thread's last autograd node when it ran an op with grad mode off, and that of its last
// custom function in Python. They tell which saves are those of a custom function in C++.
inline thread_local uint64_t ungraded_node = UINT64_MAX;
inline thread_local uint64_t python_node = UINT64_MAX;

// The host's time inside the runtime: under its lock, with its own ops unseen.
class Follower::Session {
 public:
  explicit Session(Follower& follower)
      : follower_(follower),
        lock_(follower.lock_),
        timed_(follower_.session_depth_++ == 0 && follower_.Leads() &&
               !KernelContext::current.observed) {
    if (timed_) follower_.observer().OnEnter();
    follower_.pager_.Drain();
    if (follower_.session_depth_ == 1) follower_.DrainDiscarded();
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (follower_.session_depth_ == 1) follower_.DrainDiscarded();
    follower_.pager_.Drain();
    if (timed_) follower_.observer().OnLeave();
    --follower_.session_depth_;
  }

 private:
  Follower& follower_;
  std::scoped_lock<Lock> lock_;
  Unintercepted unseen_;
  bool timed_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_FOLLOWER_STATE_H_
