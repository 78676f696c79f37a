#include "planner/simulator.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "planner/step.h"

namespace lowtide::core {
namespace {

using Work = Timeline::Work;
using What = Demands::Event::What;

absl::Status Misfit(OpId op, ValueId value, const char* fault) {
  return absl::InvalidArgumentError(
      absl::StrFormat("The plan does not fit this profile: at op %d, value %d %s. Make a plan from "
                      "this profile.",
                      op.index, value.index, fault));
}

class Simulation {
 public:
  Simulation(const Step& step, std::span<const Action> actions, Timeline* timeline,
             Demands* demands = nullptr)
      : step_(step),
        actions_(actions),
        timeline_(timeline),
        demands_(demands),
        states_(step.values.size()) {}

  absl::StatusOr<Cost> Run() {
    LOWTIDE_RETURN_IF_ERROR(Prepare());
    if (warming_up_) {
      const IdVector<ValueId, State> fresh = states_;
      LOWTIDE_RETURN_IF_ERROR(RunStep());
      Restart(fresh);
    }
    LOWTIDE_RETURN_IF_ERROR(RunStep());
    return cost_;
  }

 private:
  struct State {
    double copied_at = 0;  // When its latest copy, either way, is done.
    OpId last_rerun;       // Only for a value with no producer, which actions cannot name.
    bool present = true;
    bool held = false;
    bool on_host = false;
    bool arriving = false;
  };

  absl::Status RunStep() {
    if (timeline_ != nullptr) *timeline_ = {};
    for (now_ = OpId(0); now_ < step_.ops.end_id(); ++now_.index) {
      for (const ValueId value : step_.ops[now_].freed) EndPlainLife(value);
      op_peak_bytes_ = 0;
      while (next_ < actions_.size() && actions_[next_].op == now_) LOWTIDE_RETURN_IF_ERROR(Act());
      for (const ValueId value : let_go_) Free(value);
      let_go_.clear();
      LOWTIDE_RETURN_IF_ERROR(RunOp());
    }
    cost_.step_seconds = std::max(compute_, host_);
    return absl::OkStatus();
  }

  // What lasts is where the last step left it, and copies that it started go on.
  void Restart(IdVector<ValueId, State> fresh) {
    const double seconds = std::exchange(cost_, {}).step_seconds;
    extra_bytes_ = host_bytes_ = 0;
    for (ValueId id(0); id < step_.values.end_id(); ++id.index) {
      const StepValue& value = step_.values[id];
      if (!value.becomes) continue;
      const State& last = states_[id];
      State& first = fresh[value.becomes];
      first = {last.copied_at - seconds,
               first.last_rerun,
               last.present,
               false,
               last.on_host,
               last.arriving};
      extra_bytes_ -= first.present ? 0 : value.bytes;
      host_bytes_ += first.on_host ? value.bytes : 0;
    }
    states_ = std::move(fresh);
    cost_.host_bytes = host_bytes_;
    copy_out_ -= seconds;
    copy_in_ -= seconds;
    host_ = compute_ = 0;
    next_ = 0;
    warming_up_ = false;
  }

  void Note(What what, ValueId id) {
    if (demands_ == nullptr) return;
    demands_->events.push_back({what, id, static_cast<int32_t>(demands_->moments.size())});
  }

  void NoteMoment(size_t action, int64_t unplanned_bytes, double start, bool quiet) {
    if (demands_ == nullptr) return;
    demands_->moments.push_back({now_, action, unplanned_bytes + extra_bytes_, start, quiet});
  }

  absl::Status Prepare() {
    OpId previous(0);
    for (const Action& action : actions_) {
      if (!action.value || action.value >= step_.values.end_id() || action.op < previous ||
          action.op > step_.ops.end_id()) {
        return Misfit(action.op, action.value, "is unknown or out of order");
      }
      previous = action.op;
      const OpId producer = step_.values[action.value].producer;
      warming_up_ |= !producer;
      if (producer >= action.op || (!producer && action.verb == Verb::kRecompute)) {
        return Misfit(action.op, action.value, "has not been made");
      }
      if (action.verb != Verb::kRecompute) continue;
      for (const ValueId input : step_.ops[producer].inputs) {
        const StepValue& source = step_.values[input];
        if (source.producer || (source.overwriter && source.overwriter < action.op)) continue;
        states_[input].last_rerun = action.op;
      }
    }
    return absl::OkStatus();
  }

  void EndPlainLife(ValueId id) {
    const State& state = states_[id];
    extra_bytes_ += step_.values[id].bytes;
    if (!state.held && state.last_rerun < now_) Free(id);
  }

  void Free(ValueId id) {
    Note(What::kFreed, id);
    SetPresent(id, false);
    GiveUpCopy(id);
  }

  void SetPresent(ValueId id, bool present) {
    if (std::exchange(states_[id].present, present) == present) return;
    extra_bytes_ += present ? step_.values[id].bytes : -step_.values[id].bytes;
  }

  void GiveUpCopy(ValueId id) {
    states_[id].arriving = false;
    if (std::exchange(states_[id].on_host, false)) host_bytes_ -= step_.values[id].bytes;
  }

  void Reach(int64_t unplanned_bytes) {
    op_peak_bytes_ = std::max(op_peak_bytes_, unplanned_bytes + extra_bytes_);
  }

  void SpendOnHost(double seconds) {
    host_ += seconds;
    if (!step_.asynchronous) compute_ = host_;
  }

  // Returns when the work starts.
  double Compute(double seconds) {
    const double start = std::max(compute_, host_);
    compute_ = start + seconds;
    if (!step_.asynchronous) host_ = compute_;
    return start;
  }

  void WaitUntil(double time) {
    cost_.stall_seconds += std::max(0.0, time - std::max(compute_, host_));
    compute_ = std::max(compute_, time);
  }

  void Record(Work work, OpId op, ValueId value, double start, double end) {
    if (timeline_ != nullptr) timeline_->slices.push_back({work, op, value, start, end});
  }

  // A copy follows the compute that was launched before it, whose memory it may read or reuse.
  void Copy(Work work, ValueId id, double seconds, double& queue) {
    SpendOnHost(step_.launch_seconds);
    const double start = std::max({queue, compute_, host_});
    queue = states_[id].copied_at = start + seconds;
    Record(work, now_, id, start, queue);
    if (!step_.asynchronous) cost_.stall_seconds += seconds;
    Compute(seconds * step_.copy_interference);
  }

  absl::Status Read(ValueId id) {
    State& state = states_[id];
    if (!state.present) return Misfit(now_, id, "is read but is not on the device");
    Note(What::kRead, id);
    if (std::exchange(state.arriving, false)) {
      WaitUntil(state.copied_at);
      if (!step_.values[id].keeps_home) GiveUpCopy(id);
    }
    return absl::OkStatus();
  }

  absl::Status Act() {
    const auto [op, verb, id] = actions_[next_];
    if (verb == Verb::kRecompute) return Rerun();
    ++next_;
    SpendOnHost(step_.action_seconds);
    const StepValue& value = step_.values[id];
    State& state = states_[id];
    if (verb == Verb::kRelease) {
      state.held = false;
      if (now_ >= value.freed) Free(id);
    } else if (verb == Verb::kPrefetch) {
      if (warming_up_ && state.present) return absl::OkStatus();
      if (state.present || !state.on_host) return Misfit(op, id, "has no copy to bring back");
      SetPresent(id, true);
      state.arriving = true;
      Reach(step_.ops[now_].start_bytes);
      Copy(Work::kCopyIn, id, value.in_seconds, copy_in_);
    } else if (!state.present) {
      if (!value.unused) return Misfit(op, id, "is not on the device");
    } else if (verb == Verb::kHold) {
      state.held = true;
      Note(What::kHeld, id);
    } else if (verb == Verb::kOffload) {
      if (std::exchange(state.on_host, true)) return absl::OkStatus();
      cost_.host_bytes = std::max(cost_.host_bytes, host_bytes_ += value.bytes);
      // What no op reads has left before the step.
      if (!value.unused) Copy(Work::kCopyOut, id, value.out_seconds, copy_out_);
    } else if (value.producer || state.on_host) {  // Or its copy is of the step before the first.
      Note(What::kDropped, id);
      if (state.on_host) WaitUntil(state.copied_at);
      SetPresent(id, false);
    }
    return absl::OkStatus();
  }

  bool NextIs(Verb verb) const {
    return next_ < actions_.size() && actions_[next_].op == now_ && actions_[next_].verb == verb;
  }

  absl::Status Rerun() {
    const ValueId first = actions_[next_].value;
    const OpId producer = step_.values[first].producer;
    const StepOp& op = step_.ops[producer];
    const size_t listed = next_;
    while (NextIs(Verb::kRecompute) && step_.values[actions_[next_].value].producer == producer) {
      ++next_;
    }
    const std::span<const Action> outputs = actions_.subspan(listed, next_ - listed);
    SpendOnHost(op.launch_seconds + step_.action_seconds * static_cast<double>(outputs.size()));

    int64_t cloned_bytes = op.overwritten_bytes;
    for (const ValueId input : op.inputs) {
      LOWTIDE_RETURN_IF_ERROR(Read(input));
      if (states_[input].last_rerun == now_ && now_ >= step_.values[input].freed) {
        let_go_.push_back(input);
      }
    }
    for (const ValueId output : op.outputs) {
      if (NextIs(Verb::kRelease) && actions_[next_].value == step_.values[output].overwrites) {
        cloned_bytes -= step_.values[output].bytes;
      }
    }
    const double seconds = op.rerun_seconds + step_.CloneSeconds(cloned_bytes);
    cost_.recompute_seconds += seconds;
    const double start = Compute(seconds);

    const int64_t bytes = step_.ops[now_].start_bytes + op.rerun_bytes + cloned_bytes;
    Reach(bytes);
    for (const Action& output : outputs) Note(What::kMade, output.value);
    NoteMoment(listed, bytes, start, /*quiet=*/false);
    for (const Action& output : outputs) SetPresent(output.value, true);
    Record(Work::kRerun, producer, first, start, compute_);
    return absl::OkStatus();
  }

  absl::Status RunOp() {
    const StepOp& op = step_.ops[now_];
    SpendOnHost(op.host_seconds);
    for (const ValueId value : op.wanted) LOWTIDE_RETURN_IF_ERROR(Read(value));
    for (const ValueId value : op.reads) {
      if (now_ < step_.values[value].freed) LOWTIDE_RETURN_IF_ERROR(Read(value));
    }
    int64_t cloned_bytes = 0;
    for (const ValueId output : op.outputs) {
      const ValueId old = step_.values[output].overwrites;
      if (old && now_ < step_.values[old].freed) LOWTIDE_RETURN_IF_ERROR(Read(old));
      Note(old ? What::kWritten : What::kMade, output);
      if (!old) continue;
      if (states_[old].on_host) WaitUntil(states_[old].copied_at);
      GiveUpCopy(old);
      if (states_[old].held) cloned_bytes += step_.values[old].bytes;
    }
    Reach(op.peak_bytes + cloned_bytes);
    const double start = Compute(op.device_seconds + step_.CloneSeconds(cloned_bytes));
    NoteMoment(next_, op.peak_bytes + cloned_bytes, start, op.quiet);
    Record(Work::kOp, now_, ValueId(), start, compute_);

    if (!cost_.peak_op || op_peak_bytes_ > cost_.peak_bytes) {
      cost_.peak_bytes = op_peak_bytes_;
      cost_.peak_op = now_;
    }
    if (timeline_ != nullptr) timeline_->peak_bytes.push_back(op_peak_bytes_);
    return absl::OkStatus();
  }

  const Step& step_;
  std::span<const Action> actions_;
  Timeline* timeline_;
  Demands* demands_;
  bool warming_up_ = false;  // In the first of two steps.
  IdVector<ValueId, State> states_;
  std::vector<ValueId> let_go_;  // Values with no producer that were kept for this op's reruns.
  OpId now_;
  size_t next_ = 0;

  // When each is done with what it has been given so far.
  double host_ = 0;
  double compute_ = 0;
  double copy_out_ = 0;
  double copy_in_ = 0;

  int64_t extra_bytes_ = 0;  // On the device now, less what plain PyTorch would have.
  int64_t host_bytes_ = 0;
  int64_t op_peak_bytes_ = 0;
  Cost cost_;
};

}  // namespace

absl::StatusOr<Cost> Simulate(const Step& step, std::span<const Action> actions,
                              Timeline* timeline) {
  return Simulation(step, actions, timeline).Run();
}

absl::StatusOr<Demands> TraceDemands(const Step& step, std::span<const Action> actions) {
  Demands demands;
  LOWTIDE_ASSIGN_OR_RETURN(const Cost cost, Simulation(step, actions, nullptr, &demands).Run());
  demands.seconds = cost.step_seconds;
  return demands;
}

absl::StatusOr<Cost> Simulate(const Profile& profile, std::span<const Action> actions,
                              Timeline* timeline) {
  return Simulate(Digest(profile), actions, timeline);
}

}  // namespace lowtide::core
