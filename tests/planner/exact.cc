#include "tests/planner/exact.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "graph/lifetime.h"
#include "planner/step.h"

namespace lowtide::core {
namespace {

// One bit for each value.
using Set = uint64_t;
Set Bit(ValueId value) { return Set{1} << static_cast<unsigned>(value.index); }

struct State {
  OpId op;
  Set device = 0;
  Set host = 0;
  auto operator<=>(const State&) const = default;
};

class Solver {
 public:
  Solver(const Profile& profile, int64_t budget_bytes, int64_t host_limit_bytes)
      : graph_(profile.graph),
        link_(profile.device.link),
        budget_(budget_bytes),
        host_limit_(host_limit_bytes) {
    for (ValueId id(0); id.index < std::ssize(graph_.values); ++id.index) {
      if (graph_[id].kind == Kind::kActivation) activations_.push_back(id);
    }
  }

  std::optional<double> AddedSeconds() {
    absl::flat_hash_set<std::tuple<OpId, Set, Set>> seen;
    for (open_.emplace(0, State{OpId(0)}); !open_.empty();) {
      std::tie(seconds_, now_) = open_.top();
      open_.pop();
      if (now_.op == graph_.end()) return seconds_;
      if (!seen.emplace(now_.op, now_.device, now_.host).second) continue;
      crowded_ = false;
      for (const ValueId id : activations_) Fetch(id);
      for (OpId op(0); op < now_.op && graph_[op].phase == Phase::kForward; ++op.index) Rerun(op);
      Advance();
      // Nothing is lost by putting an eviction off until something does not fit.
      if (!crowded_) continue;
      for (const ValueId id : activations_) Evict(id);
    }
    return std::nullopt;
  }

 private:
  int64_t Bytes(Set set) const {
    int64_t bytes = 0;
    for (const ValueId id : activations_) bytes += (set & Bit(id)) != 0 ? graph_[id].bytes : 0;
    return bytes;
  }

  bool Fits(int64_t unplanned_bytes, Set device) {
    Set plain = 0;
    for (const ValueId id : activations_) {
      if (graph_[id].producer < now_.op && now_.op < graph_[id].freed) plain |= Bit(id);
    }
    const bool fits = unplanned_bytes + Bytes(device) - Bytes(plain) <= budget_;
    crowded_ = crowded_ || !fits;
    return fits;
  }

  void Go(double seconds, Set device, Set host) {
    open_.emplace(seconds_ + seconds, State{now_.op, device, host});
  }

  void Fetch(ValueId id) {
    const Value& value = graph_[id];
    const Set bit = Bit(id);
    if ((now_.host & bit) != 0 && Fits(graph_[now_.op].start_bytes, now_.device | bit)) {
      Go(kLaunchSeconds + CopyInSeconds(link_, value.bytes), now_.device | bit, now_.host & ~bit);
    }
  }

  void Evict(ValueId id) {
    const Value& value = graph_[id];
    const Set bit = Bit(id);
    if ((now_.device & bit) == 0 || now_.op < value.released) return;
    Go(0, now_.device & ~bit, now_.host);
    if (Bytes(now_.host | bit) <= host_limit_) {
      Go(kLaunchSeconds + CopyOutSeconds(link_, value.bytes), now_.device & ~bit, now_.host | bit);
    }
  }

  void Rerun(OpId id) {
    const Op& op = graph_[id];
    for (const ValueId input : op.inputs) {
      const Value& source = graph_[input];
      if (!source.producer) continue;
      if ((now_.device & Bit(input)) == 0) return;
      if (!source.stable && (source.saved || now_.op < source.freed)) return;
    }
    Set made = 0;
    for (const ValueId output : op.outputs) made |= graph_[output].recomputable ? Bit(output) : 0;
    if ((made & ~now_.device & Useful(now_.op)) == 0) return;
    const double seconds = kLaunchSeconds + op.device_seconds;
    const int64_t bytes = graph_[now_.op].start_bytes + op.peak_bytes - op.start_bytes;
    const ValueId old = graph_[op.outputs[0]].overwrites;
    const int64_t copy = old ? graph_[old].bytes : 0;
    if (Fits(bytes + copy, now_.device))
      Go(seconds + CloneSeconds(copy), now_.device | made, now_.host & ~made);
    if (old && Fits(bytes, now_.device))
      Go(seconds, (now_.device | made) & ~Bit(old), now_.host & ~made);
  }

  // Values are numbered in the order that they are made, so none feeds an earlier one.
  Set Useful(OpId op) const {
    Set useful = 0;
    for (const ValueId id : activations_) {
      if (op < graph_[id].freed) useful = 2 * Bit(id) - 1;
    }
    return useful;
  }

  void Advance() {
    const Op& op = graph_[now_.op];

    State next{OpId(now_.op.index + 1), now_.device, now_.host};
    for (const ValueId input : op.inputs) {
      if (graph_[input].kind == Kind::kActivation && (now_.device & Bit(input)) == 0) return;
    }
    ValueId old;
    for (const ValueId output : op.outputs) {
      if (graph_[output].kind == Kind::kActivation) next.device |= Bit(output);
      if (graph_[output].overwrites) old = graph_[output].overwrites;
    }
    Set spent = 0;  // Values that cannot be held.
    for (const ValueId id : activations_) {
      if (!graph_[id].stable && graph_[id].freed <= now_.op) spent |= Bit(id);
    }
    for (const ValueId id : activations_) {
      if (!graph_[id].stable && graph_[id].freed <= next.op) next.device &= ~Bit(id);
    }
    next.device &= Useful(next.op);
    next.host &= Useful(next.op);
    const Set during = now_.device & ~spent;
    if (old && Fits(op.peak_bytes + graph_[old].bytes, during)) {
      open_.emplace(seconds_ + CloneSeconds(graph_[old].bytes), next);
    }
    if (old) next.device &= ~Bit(old);
    if (Fits(op.peak_bytes, during)) open_.emplace(seconds_, next);
  }

  static double CloneSeconds(int64_t bytes) { return Step().CloneSeconds(bytes); }

  const Graph& graph_;
  HostLink link_;
  int64_t budget_;
  int64_t host_limit_;
  std::vector<ValueId> activations_;
  using Entry = std::pair<double, State>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> open_;
  double seconds_ = 0;
  State now_;
  bool crowded_ = false;
};

}  // namespace

std::optional<double> ExactStepSeconds(const Profile& profile, int64_t budget_bytes,
                                       int64_t host_limit_bytes) {
  const std::optional<double> added =
      Solver(profile, budget_bytes, host_limit_bytes).AddedSeconds();
  if (!added) return std::nullopt;
  return StepSeconds(profile) + *added;
}

}  // namespace lowtide::core
