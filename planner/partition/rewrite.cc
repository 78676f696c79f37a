#include "planner/partition/rewrite.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iterator>
#include <vector>

namespace lowtide::core {
namespace {

OpId After(OpId op) { return OpId(op.index + 1); }

// What `first` saves and `second` does not, less parameters.
std::vector<const Value*> OnlyIn(const Joint& joint, const Partition& first,
                                 const Partition& second) {
  std::vector<ValueId> ids;
  std::ranges::set_difference(first.saved, second.saved, std::back_inserter(ids));
  std::vector<const Value*> values;
  for (const ValueId id : ids) {
    if (joint.graph[id].kind != Kind::kParameter) values.push_back(&joint.graph[id]);
  }
  return values;
}

// The step has no names for a region's values, but those of one size are as good as each other.
// The allocator rounds sizes up, and the compiler may pad rows.
bool SameSize(const Value& in_step, const Value& in_joint) {
  constexpr int64_t kRoundingBytes = 512;
  return std::abs(in_step.bytes - in_joint.bytes) <= kRoundingBytes + in_joint.bytes / 16;
}

template <typename Accept>
ValueId FindLike(const Graph& step, std::span<const ValueId> among, const Value& like,
                 Accept accept) {
  ValueId best;
  const auto distance = [&](ValueId id) { return std::abs(step[id].bytes - like.bytes); };
  for (const ValueId id : among) {
    if (!SameSize(step[id], like) || !accept(step[id])) continue;
    if (!best || distance(id) < distance(best)) best = id;
  }
  return best;
}

class Rewriter {
 public:
  explicit Rewriter(Graph& step) : step_(step), change_(step.ops.size() + 1) {}

  void Apply(const Repartition& call, double caution) {
    const auto grow = [&](Op& op, int64_t given_bytes, int64_t from_bytes, int64_t to_bytes) {
      // That one estimate was too high does not mean that the next will be.
      const int64_t measured_bytes = op.peak_bytes - op.start_bytes + given_bytes;
      if (caution > 0) from_bytes = std::min(from_bytes, measured_bytes);
      op.peak_bytes += std::llround((1 + caution) * static_cast<double>(to_bytes)) - from_bytes;
    };
    Op& backward = step_[call.backward];
    grow(step_[call.forward], 0, call.from->forward_bytes, call.to->forward_bytes);
    grow(backward, call.from->saved_bytes, call.from->backward_bytes, call.to->backward_bytes);
    backward.peak_bytes += call.doubt_bytes;
    for (const Value* value : OnlyIn(*call.joint, *call.from, *call.to)) Unsave(call, *value);
    for (const Value* value : OnlyIn(*call.joint, *call.to, *call.from)) Save(call, *value);
    backward.device_seconds =
        std::max(backward.device_seconds + call.to->seconds - call.from->seconds,
                 backward.device_seconds / 2);
  }

  void Finish() {
    int64_t bytes = 0;
    for (size_t i = 0; i < step_.ops.size(); ++i) {
      Op& op = step_.ops[i];
      bytes += change_[i];
      op.start_bytes += bytes;
      op.end_bytes += bytes;
      op.peak_bytes = std::max({op.peak_bytes + bytes, op.start_bytes, op.end_bytes});
    }
  }

 private:
  // The peaks of the call's own ops are estimated as a whole.
  void Occupy(const Repartition& call, const Value& value, int64_t bytes) {
    if (value.released > call.backward) return;
    if (value.producer == call.forward && value.released == After(call.forward)) {
      step_[call.forward].end_bytes += bytes;
    }
    change_[value.released.index] += bytes;
    change_[call.backward.index] -= bytes;
    step_[call.backward].start_bytes += bytes;
  }

  void Unsave(const Repartition& call, const Value& like) {
    std::vector<ValueId>& read = step_[call.backward].inputs;
    const ValueId id = FindLike(step_, read, like, [&](const Value& value) {
      return value.saved && value.unpacked.size() == 1 &&
             (value.producer == call.forward) == static_cast<bool>(like.producer);
    });
    if (!id) return;
    std::erase(read, id);
    Value& value = step_[id];
    Occupy(call, value, -value.bytes);
    value.saved = false;
    value.unpacked.clear();
    value.freed = value.released;
  }

  void Save(const Repartition& call, const Value& like) {
    Op& forward = step_[call.forward];
    ValueId id;
    if (like.producer) {
      Value added;
      added.bytes = like.bytes;
      added.producer = call.forward;
      added.released = After(call.forward);
      added.recomputable = std::ranges::any_of(
          forward.outputs, [&](ValueId sibling) { return step_[sibling].recomputable; });
      id = forward.outputs.emplace_back(std::ssize(step_.values));
      step_.values.push_back(std::move(added));
    } else {
      id = FindLike(step_, forward.inputs, like, [&](const Value& value) {
        return value.producer && !value.saved && value.freed <= call.backward;
      });
      if (!id) return;  // It is there anyway.
    }
    Value& value = step_[id];
    Occupy(call, value, value.bytes);
    value.saved = true;
    value.freed = After(call.backward);
    value.unpacked = {{call.backward, value.freed}};
    step_[call.backward].inputs.push_back(id);
  }

  Graph& step_;
  std::vector<int64_t> change_;  // In the bytes allocated, at each op.
};

}  // namespace

bool IsSound(const Graph& step, const Repartition& change) {
  const auto is_written = [&](ValueId input) {
    const OpId last(step[input].freed.index - 1);
    return last > change.forward && last < change.backward &&
           std::ranges::any_of(
               step[last].outputs,
               [&](ValueId output) { return step[output].overwrites == input; });
  };
  for (const Value* added : OnlyIn(*change.joint, *change.to, *change.from)) {
    if (added->producer) continue;
    for (const ValueId input : step[change.forward].inputs) {
      if (SameSize(step[input], *added) && is_written(input)) return false;
    }
  }
  return true;
}

Profile Repartitioned(Profile profile, std::span<const Repartition> changes, double caution) {
  Rewriter rewriter(profile.graph);
  for (const Repartition& change : changes) {
    if (change.from->saved != change.to->saved) rewriter.Apply(change, caution);
  }
  rewriter.Finish();
  profile.steps.clear();  // The ops' times are to say how long it takes.
  return profile;
}

}  // namespace lowtide::core
