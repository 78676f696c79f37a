// A profile digested for planning: times anchored to the measured step, lifetimes as ranges of
// slots, and what may be rerun or copied.

#ifndef LOWTIDE_PLANNER_STEP_H_
#define LOWTIDE_PLANNER_STEP_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "graph/graph.h"
#include "graph/profile.h"

namespace lowtide::core {

// The least host time that the runtime spends on any action, and on top of that on a rerun or a
// copy.
inline constexpr double kActionSeconds = 2e-6;
inline constexpr double kLaunchSeconds = 8e-6;
// A GPU's copies take this much longer beside its kernels than when they are timed alone.
inline constexpr double kBusyLink = 1.07;

// A vector that is indexed by one kind of id.
template <typename Key, typename T>
class IdVector : public std::vector<T> {
 public:
  using std::vector<T>::vector;
  T& operator[](Key id) { return this->data()[id.index]; }
  const T& operator[](Key id) const { return this->data()[id.index]; }
  Key end_id() const { return Key(std::ssize(*this)); }
};

// Memory is counted twice for each op: during the actions before it, and during the op itself.
using Slot = int32_t;
constexpr Slot ActionSlot(OpId op) { return 2 * op.index; }
constexpr Slot OpSlot(OpId op) { return 2 * op.index + 1; }
constexpr OpId OpAt(Slot slot) { return OpId(slot / 2); }

// The slots from `begin` up to, but without, `end`.
struct Range {
  Slot begin = 0;
  Slot end = 0;

  bool empty() const { return begin >= end; }
  bool contains(Slot slot) const { return begin <= slot && slot < end; }
  bool operator==(const Range&) const = default;
};

using ValueList = absl::InlinedVector<ValueId, 4>;

struct StepOp {
  double device_seconds = 0;
  double host_seconds = 0;
  double start_seconds = 0;   // When the op before it is done, in the unplanned step.
  double rerun_seconds = 0;   // On the device.
  double launch_seconds = 0;  // Of a rerun, on the host.
  double rerun_price = 0;     // What the search expects a rerun to add to the step.
  int64_t start_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t rerun_bytes = 0;        // What a rerun needs on top, if it works in place where it did.
  int64_t overwritten_bytes = 0;  // What it needs besides if it works on copies.
  ValueList reads;                // The op's own inputs.
  ValueList inputs;               // Of a rerun.
  ValueList outputs;
  ValueList wanted;    // Saved values that the program takes up again here.
  bool quiet = false;  // Nothing that the program has may move just before it.
  ValueList freed;     // What plain PyTorch has freed since the op before.
};

struct StepValue {
  int64_t bytes = 0;
  OpId producer;
  OpId overwriter;  // The op that turns it into the next version.
  ValueId overwrites;
  OpId freed;
  // Where the program has it, in order. The first range starts at its producer.
  absl::InlinedVector<Range, 2> busy;
  double out_seconds = 0;
  double in_seconds = 0;
  bool saved = false;
  bool stable = false;
  bool swappable = false;
  bool recomputable = false;  // Also as far as its sources are concerned.
  Paging paging = Paging::kNever;
  bool keeps_home = false;  // Its copy on the host outlasts a read.
  bool unused = false;      // Older than the step, and no op reads it.
  // For what lasts from step to step: the first version of its storage, which this one is to the
  // next step.
  ValueId becomes;
};

struct Step {
  IdVector<OpId, StepOp> ops;
  IdVector<ValueId, StepValue> values;
  bool asynchronous = false;
  double seconds = 0;  // Unplanned.
  int64_t peak_bytes = 0;
  Slot peak_slot = 0;
  struct Pass {
    OpId begin;
    OpId turn;  // Where its backward begins.
  };
  std::vector<Pass> passes;
  // Those two on the profile's host.
  double action_seconds = kActionSeconds;
  double launch_seconds = kLaunchSeconds;
  // How much of a second of work for each shows in the step's time. On a GPU the slower one counts.
  double device_weight = 1;
  double host_weight = 1;
  // The share of a copy's time that the compute queue loses, even when it never waits for it.
  double copy_interference = 1;

  Slot slots() const { return ActionSlot(ops.end_id()); }
  // The nearest action slots on either side of a time in the unplanned step.
  Slot SlotBefore(double time) const;
  Slot SlotAfter(double time) const;
  // The time of a copy within the device.
  double CloneSeconds(int64_t bytes) const;
};

// How far a plan stays under its budget, as a GPU's allocator may hand out other blocks each step.
int64_t MarginBytes(const Step& step, int64_t budget_bytes);

// Without a timed step, nothing confirms that a GPU really waits for its host. A search that doubts
// it does not count on idle time to hide reruns.
enum class HostTimes : uint8_t { kTrusted, kDoubted };

// `profile` must pass CheckProfile.
Step Digest(const Profile& profile, HostTimes host = HostTimes::kTrusted);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_STEP_H_
