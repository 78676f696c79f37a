// A set of evictions and all that follows from it: the reruns, what is held for them, and the
// memory at each slot. A change costs time only where it has an effect, and can be taken back.
//
// A value is needed where the program has it and where a rerun reads it. The stretches between are
// its gaps. It stays on the device through a gap unless an eviction lies in it.

#ifndef LOWTIDE_PLANNER_LAYOUT_H_
#define LOWTIDE_PLANNER_LAYOUT_H_

#include <compare>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "graph/plan.h"
#include "planner/skyline.h"
#include "planner/step.h"

namespace lowtide::core {

// Time on the host link, on the unplanned step's clock, that lets a swap hide behind compute.
struct Booking {
  double out_seconds = 0;  // When the copy out starts.
  double in_seconds = 0;   // When the copy in starts.
  Range away;              // Between the two copies.

  bool operator==(const Booking&) const = default;
};

struct Eviction {
  Slot slot = 0;  // Names the gap, which may grow or shrink as other evictions come and go.
  Method method = Method::kRecompute;
  bool alone = false;  // It is dropped again after an earlier rerun for another output.
  int32_t lead = 0;    // It is recomputed this many ops before it is needed.
  Booking booking{};   // Empty for a swap that compute waits for.

  bool operator==(const Eviction&) const = default;
};
using Evictions = absl::InlinedVector<Eviction, 1>;
using Choices = std::vector<std::pair<ValueId, Evictions>>;

// An eviction in effect.
struct Absence {
  Range gap;
  Range away;  // The slots that it is not counted in.
  OpId back;   // Where it is recomputed, or at the latest fetched. None if nothing needs it again.
  Method method = Method::kRecompute;
  bool hidden = false;

  bool operator==(const Absence&) const = default;
};
using Absences = absl::InlinedVector<Absence, 1>;

class Layout {
 public:
  explicit Layout(const Step& step);

  // Changes take effect, together, at Settle.
  void Set(ValueId value, Evictions evictions);
  void Settle();

  size_t Checkpoint() const { return journal_.size(); }
  void RollBack(size_t checkpoint);
  void ForgetHistory() { journal_.clear(); }

  const Step& step() const { return step_; }
  const Skyline& device() const { return device_; }
  int64_t host_bytes() const { return host_.peak(); }
  // An estimate of the time added to the step. On a CPU it is exact.
  double seconds() const { return seconds_; }
  // Whether a rerun reads a value that cannot be kept for it.
  bool faulty() const { return faults_ > 0; }
  bool faulty(ValueId value) const { return values_[value].footprint.faulty; }
  // Counts the updates made so far: a clock that is the same on every machine.
  int64_t work() const { return work_ + device_.visits() / kVisitsPerWork; }

  const Evictions& evictions(ValueId value) const { return values_[value].evictions; }
  const Absences& absences(ValueId value) const { return values_[value].footprint.absences; }
  const Absence* AbsenceAt(ValueId value, Slot slot) const;
  const Absence* RecomputedAt(ValueId value, OpId op) const;
  bool held(ValueId value) const { return values_[value].footprint.held; }
  // Recomputed only for the reruns before one op, so that it needs neither kHold nor kDrop.
  bool fleeting(ValueId value) const { return values_[value].footprint.fleeting; }
  Choices choices() const;

  // Empty if the value is needed at `slot`.
  Range GapAt(ValueId value, Slot slot) const;
  absl::InlinedVector<Range, 2> Gaps(ValueId value) const;
  // The op before which the value is needed at the end of `gap`; none if its life just ends.
  OpId NeededAt(ValueId value, Range gap) const;

  // The slot from which neither the program nor a rerun needs the value.
  Slot LifeEnd(ValueId value) const;

  // Appends the reruns before `op`, with the prefetches, releases and drops between them.
  void AppendReruns(OpId op, std::vector<Action>& actions) const { Walk(op, &actions); }

 private:
  static constexpr int64_t kVisitsPerWork = 48;

  struct Read {
    OpId at;
    OpId reader;
    auto operator<=>(const Read&) const = default;
  };
  // What one value adds to the totals.
  struct Footprint {
    Absences absences;
    Range overtime;  // Where it is needed past its plain life.
    OpId last_read;
    double seconds = 0;
    bool held = false;
    bool fleeting = false;
    bool faulty = false;
    bool operator==(const Footprint&) const = default;
  };
  struct ValueState {
    Evictions evictions;
    absl::InlinedVector<Read, 2> reads;  // By reruns, in order.
    Footprint footprint;
  };
  // What the reruns before one op add, at their highest, to the bytes there when they start.
  struct Burst {
    int64_t bytes = 0;
    double seconds = 0;
  };
  using OpList = absl::InlinedVector<OpId, 4>;
  struct OpState {
    OpList rerun_at;     // Where this op is rerun, in order.
    OpList reruns_here;  // The ops that are rerun before this one, in order.
    Burst burst;
    bool queued = false;
    bool stale = false;
  };
  // A recomputed absence that waits for a rerun of its producer.
  struct Request {
    OpId at;
    size_t output = 0;
    size_t absence = 0;
    bool alone = false;
    auto operator<=>(const Request&) const = default;
  };
  using Requests = absl::InlinedVector<Request, 4>;

  void Touch(ValueId value);
  void MarkStale(OpId op);
  void UpdateOp(OpId op);
  Absences FindAbsences(ValueId value, size_t output, Requests& requests) const;
  void SetRerun(OpId op, OpId at, bool wanted);
  void UpdateValue(ValueId value, Absences absences, bool rerun_once);
  bool AwaitsRerun(ValueId value, OpId op) const;
  double Price(ValueId value, const Footprint& footprint) const;
  void Count(ValueId value, int sign);
  Burst Walk(OpId at, std::vector<Action>* actions) const;
  int64_t Fetch(Read read, std::vector<Action>* actions) const;
  int64_t LetGo(Read read, ValueId input, std::vector<Action>* actions) const;

  const Step& step_;
  IdVector<ValueId, ValueState> values_;
  IdVector<OpId, OpState> ops_;
  Skyline device_;
  Skyline host_;
  double seconds_ = 0;
  int64_t faults_ = 0;
  int64_t work_ = 0;
  std::vector<OpId> queue_;  // A heap, since an op's reruns depend only on later ops'.
  std::vector<OpId> stale_;
  Choices journal_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_LAYOUT_H_
