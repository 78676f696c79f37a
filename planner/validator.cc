#include "planner/validator.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "graph/check.h"

namespace lowtide::core {
namespace {

class Validator {
 public:
  // `before` has run the step before this one.
  Validator(const Graph& graph, const Plan& plan, const Validator* before)
      : graph_(graph),
        actions_(plan.actions),
        pages_(plan.pages.value_or(false)),
        first_(pages_ && before == nullptr) {
    for (ValueId id(0); id.index < std::ssize(graph.values); ++id.index) {
      const Value& value = graph[id];
      freed_at_[Freed(id)].push_back(id);
      if (value.overwrites) overwriter_[value.overwrites] = value.producer;
      if (before != nullptr && Freed(id) == graph.end()) Inherit(*before, id);
      for (const Span& span : value.unpacked) {
        const OpId last(std::min(span.end, Freed(id)).index - 1);
        unpacked_at_[std::min(span.begin, last)].push_back(id);
      }
    }
    for (const Action& action : actions_) {
      if (action.verb != Verb::kRecompute) continue;
      last_recompute_[action.value] = action.op;
      for (const ValueId input : Sources(action.value)) {
        if (!graph[input].producer) kept_until_[input] = action.op;
      }
    }
  }

  absl::Status Run(const Plan& plan) {
    for (now_ = OpId(0); now_ < graph_.end() && fault_.empty(); ++now_.index) RunMoment();
    for (const auto& [id, bytes] : extra_) Require(bytes <= 0, id, "is never released");
    for (const ValueId id : held_) Require(false, id, "is never released");
    if (fault_.empty() && !first_ &&
        (peak_bytes_ != plan.peak_bytes || most_host_ != plan.host_bytes)) {
      fault_ = absl::StrFormat("it takes %d bytes and %d on the host, but says %d and %d",
                               peak_bytes_, most_host_, plan.peak_bytes, plan.host_bytes);
    }
    if (fault_.empty()) return absl::OkStatus();
    return absl::FailedPreconditionError("The plan is not valid: " + fault_ + ".");
  }

 private:
  void Require(bool condition, ValueId id, const char* fault) {
    if (condition || !fault_.empty()) return;
    fault_ = absl::StrFormat("at op %d, value %d %s", now_.index, id.index, fault);
  }

  ValueId FirstVersion(ValueId id) const {
    while (graph_[id].overwrites) id = graph_[id].overwrites;
    return id;
  }

  void Inherit(const Validator& before, ValueId last) {
    const ValueId first = FirstVersion(last);
    if (graph_[first].producer || before.overwriter_.contains(last)) return;
    if (before.dropped_.contains(last)) dropped_.insert(first);
    if (before.arriving_.contains(last)) arriving_.insert(first);
    if (before.on_host_.contains(last)) {
      on_host_.insert(first);
      most_host_ = host_bytes_ += graph_[first].bytes;
    }
    Recount(first);
  }

  bool MayLeave(ValueId id) const {
    const bool pageable = pages_ && graph_[id].paging > Paging::kNever;
    // What no op reads stays away from step to step.
    return (OnDevice(id) || (pageable && !graph_[id].producer)) && (pageable || !ProgramHas(id));
  }

  OpId Freed(ValueId id) const { return graph_[id].freed ? graph_[id].freed : graph_.end(); }
  const std::vector<ValueId>& Sources(ValueId id) const {
    return graph_[graph_[id].producer].rerun_inputs();
  }

  bool ProgramHas(ValueId id) const {
    const Value& value = graph_[id];
    if (now_ >= Freed(id)) return false;
    return !value.saved || !value.released || now_ < value.released ||
           std::ranges::any_of(
               value.unpacked, [&](Span span) { return span.begin < now_ && now_ < span.end; });
  }

  bool OnDevice(ValueId id) const {
    return !dropped_.contains(id) &&
           (now_ < Freed(id) || held_.contains(id) || recomputed_.contains(id) ||
            (kept_until_.contains(id) && now_ <= kept_until_.at(id)));
  }

  void Recount(ValueId id) {
    const int64_t bytes = ((OnDevice(id) ? 1 : 0) - (now_ < Freed(id) ? 1 : 0)) * graph_[id].bytes;
    extra_bytes_ += bytes - std::exchange(extra_[id], bytes);
  }

  void GiveUpCopy(ValueId id) {
    arriving_.erase(id);
    if (on_host_.erase(id) > 0) host_bytes_ -= graph_[id].bytes;
  }

  void Read(ValueId id) {
    Require(OnDevice(id), id, "is read but is not on the device");
    if (arriving_.erase(id) == 0) return;
    const OpId made = graph_[FirstVersion(id)].producer;
    if (made && IsForward(graph_[made].phase)) GiveUpCopy(id);
  }

  void Reach(int64_t bytes) { peak_bytes_ = std::max(peak_bytes_, bytes + extra_bytes_); }

  static int64_t Top(const Op& op) {
    return std::max({op.start_bytes, op.peak_bytes, op.end_bytes});
  }

  void RunMoment() {
    for (const ValueId id : freed_at_[now_]) {
      if (!held_.contains(id)) GiveUpCopy(id);
      Recount(id);
    }
    while (next_ < actions_.size() && actions_[next_].op == now_) Act(actions_[next_++]);
    for (const ValueId id : std::exchange(let_go_, {})) {
      kept_until_.erase(id);
      Recount(id);
    }
    const Op& op = graph_[now_];
    for (const ValueId id : unpacked_at_[now_]) {
      if (!ProgramHas(id)) Read(id);
    }
    for (const ValueId id : op.inputs) {
      if (now_ < Freed(id)) Read(id);
    }
    int64_t copies = 0;
    for (const ValueId id : op.outputs) {
      const ValueId old = graph_[id].overwrites;
      if (!old) continue;
      if (now_ < Freed(old)) Read(old);
      GiveUpCopy(old);
      if (held_.contains(old)) copies += graph_[old].bytes;
    }
    Reach(Top(op) + copies);
  }

  // The runtime settles where a value will come from as it drops it.
  void Arm(ValueId dropped) {
    armed_.insert(dropped);
    for (std::vector<ValueId> open = {dropped}; !open.empty();) {
      const ValueId id = open.back();
      open.pop_back();
      Require(graph_[id].recomputable, id, "would have to be recomputed, but cannot be");
      for (const ValueId source : Sources(id)) {
        const Value& value = graph_[source];
        if (!value.producer || held_.contains(source) || (value.saved && now_ < Freed(source))) {
          Require(value.stable, source, "is not stable enough for a rerun to read");
        } else if (armed_.insert(source).second) {
          open.push_back(source);
        }
      }
    }
  }

  void Act(const Action& action) {
    const ValueId id = action.value;
    switch (action.verb) {
      case Verb::kHold:
        Require(OnDevice(id) && graph_[id].stable, id, "cannot be held");
        held_.insert(id);
        break;
      case Verb::kOffload:
        Require(MayLeave(id), id, "cannot be offloaded");
        Require(pages_ || !on_host_.contains(id), id, "is offloaded twice");
        if (on_host_.insert(id).second) host_bytes_ += graph_[id].bytes;
        most_host_ = std::max(most_host_, host_bytes_);
        break;
      case Verb::kDrop:
        if (first_ && !graph_[id].producer && !on_host_.contains(id)) break;
        Require(MayLeave(id) && !arriving_.contains(id), id, "cannot be dropped");
        Require(on_host_.contains(id) || !ProgramHas(id), id, "cannot be dropped");
        Require(on_host_.contains(id) || graph_[id].recomputable, id, "is lost");
        if (!on_host_.contains(id) && last_recompute_[id] >= now_) Arm(id);
        dropped_.insert(id);
        break;
      case Verb::kPrefetch:
        if (first_ && OnDevice(id)) break;
        Require(on_host_.contains(id) && dropped_.erase(id) > 0, id, "cannot be prefetched");
        arriving_.insert(id);
        Recount(id);
        Reach(graph_[now_].start_bytes);
        break;
      case Verb::kRecompute:
        Rerun(id);
        break;
      case Verb::kRelease:
        Require(held_.erase(id) + recomputed_.erase(id) > 0, id, "is released but not held");
        if (now_ >= Freed(id)) GiveUpCopy(id);
        break;
    }
    Recount(id);
  }

  bool NextIs(Verb verb) const {
    return next_ < actions_.size() && actions_[next_].op == now_ && actions_[next_].verb == verb;
  }

  void Rerun(ValueId first) {
    const OpId producer = graph_[first].producer;
    std::vector<ValueId> listed = {first};
    while (NextIs(Verb::kRecompute) && graph_[actions_[next_].value].producer == producer) {
      listed.push_back(actions_[next_++].value);
    }
    const Op& op = graph_[producer];
    for (const ValueId source : op.rerun_inputs()) {
      Read(source);
      if (graph_[source].producer) {
        Require(held_.contains(source) || recomputed_.contains(source) || graph_[source].saved,
                source, "is read by a rerun without being held");
        continue;
      }
      Require(!overwriter_.contains(source) || overwriter_[source] >= now_, source,
              "is read by a rerun after it is overwritten");
      if (kept_until_[source] == now_) let_go_.push_back(source);
    }
    int64_t fresh = 0;
    int64_t copies = 0;
    for (const ValueId id : op.outputs) {
      const ValueId old = graph_[id].overwrites;
      if (!old) fresh += graph_[id].bytes;
      if (old && !(NextIs(Verb::kRelease) && actions_[next_].value == old)) {
        copies += graph_[id].bytes;
      }
    }
    Reach(graph_[now_].start_bytes + std::max(Top(op) - op.start_bytes, fresh) + copies);
    for (const ValueId id : listed) {
      Require(!OnDevice(id) && armed_.erase(id) > 0, id, "is recomputed with no need or recipe");
      dropped_.erase(id);
      if (now_ >= Freed(id)) recomputed_.insert(id);
      Recount(id);
    }
    for (const ValueId id : op.outputs) Require(!armed_.contains(id), id, "is left out of a rerun");
  }

  const Graph& graph_;
  const std::vector<Action>& actions_;
  bool pages_;
  bool first_;  // Of two steps, and with everything on the device as it begins.
  std::map<OpId, std::vector<ValueId>> freed_at_, unpacked_at_;
  std::map<ValueId, OpId> overwriter_, last_recompute_, kept_until_;

  OpId now_{0};
  size_t next_ = 0;
  std::set<ValueId> held_, dropped_, recomputed_, on_host_, arriving_, armed_;
  std::vector<ValueId> let_go_;
  std::map<ValueId, int64_t> extra_;  // Against plain PyTorch.
  int64_t extra_bytes_ = 0;
  int64_t peak_bytes_ = 0;
  int64_t host_bytes_ = 0;
  int64_t most_host_ = 0;
  std::string fault_;
};

}  // namespace

absl::Status Validate(const Profile& profile, const Plan& plan) {
  LOWTIDE_RETURN_IF_ERROR(CheckPlan(plan));
  const Graph& graph = profile.graph;
  const bool matches =
      plan.ops.size() == graph.ops.size() &&
      std::ranges::all_of(plan.values, [&](const PlannedValue& value) {
        if (value.id.index >= std::ssize(graph.values)) return false;
        if (!value.producer) {
          if (!value.reader) return !graph[value.id].producer;
          const std::vector<ValueId>& inputs = graph[value.reader->op].inputs;
          return value.reader->input < std::ssize(inputs) &&
                 inputs[value.reader->input] == value.id;
        }
        const std::vector<ValueId>& outputs = graph[value.producer].outputs;
        return value.output < std::ssize(outputs) && outputs[value.output] == value.id;
      });
  if (!matches) return absl::FailedPreconditionError("The plan was made from another profile.");
  Validator first(graph, plan, nullptr);
  LOWTIDE_RETURN_IF_ERROR(first.Run(plan));
  return plan.pages.value_or(false) ? Validator(graph, plan, &first).Run(plan) : absl::OkStatus();
}

}  // namespace lowtide::core
