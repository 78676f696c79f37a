#include "runtime/plan_cursor.h"

#include <algorithm>
#include <utility>

#include "runtime/hash.h"

namespace lowtide::core {
namespace {

// Extra ops can pass for planned ones by chance, and so carry the cursor a little too far.
constexpr int kMaxStepsBack = 8;

uint64_t Extend(std::array<uint64_t, 3>& trail, uint64_t signature) {
  trail = {trail[1], trail[2], signature};
  return Mix(Mix(Mix(0, trail[0]), trail[1]), trail[2]);
}

}  // namespace

PlanCursor::PlanCursor(std::shared_ptr<const Plan> plan)
    : plan_(std::move(plan)), roles_(plan_->ops.size()) {
  for (int op = 0; op < std::ssize(plan_->ops); ++op) {
    ops_by_trail_[Extend(trail_, plan_->ops[op].signature)].emplace_back(op);
  }
  for (int place = 0; place < std::ssize(plan_->values); ++place) {
    const PlannedValue& value = plan_->values[place];
    if (value.reader)
      roles_[value.reader->op.index].inputs.emplace_back(value.reader->input, place);
    if (!value.producer) continue;
    places_[{value.producer, value.output}] = place;
    roles_[value.producer.index].named = true;
    if (value.method == Method::kRecompute) MarkAsRerun(value.producer);
  }
  for (const Action& action : plan_->actions) {
    const int place = action.verb == Verb::kRecompute ? PlaceOf(action.value) : -1;
    if (place >= 0) MarkAsRerun(plan_->values[place].producer);
  }
  Rewind();
}

void PlanCursor::Rewind(OpId op) {
  next_ = op;
  next_action_ =
      std::ranges::lower_bound(plan_->actions, op, {}, &Action::op) - plan_->actions.begin();
  trail_ = {};
}

OpId PlanCursor::Match(uint64_t signature) {
  const uint64_t trail = Extend(trail_, signature);
  OpId match = next_;
  if (next_.index >= std::ssize(plan_->ops) || plan_->ops[next_.index].signature != signature) {
    const auto found = ops_by_trail_.find(trail);
    if (found == ops_by_trail_.end()) return {};
    const auto nearest = std::ranges::lower_bound(found->second, OpId(next_.index - kMaxStepsBack));
    if (nearest == found->second.end()) return {};
    match = *nearest;
  }
  next_ = OpId(match.index + 1);
  return match;
}

std::span<const Action> PlanCursor::TakeUpTo(OpId op) {
  const std::span<const Action> actions = plan_->actions;
  const size_t first = next_action_;
  while (next_action_ < actions.size() && actions[next_action_].op <= op) ++next_action_;
  return actions.subspan(first, next_action_ - first);
}

void PlanCursor::MarkAsRerun(OpId op) {
  if (op && op.index < std::ssize(roles_)) roles_[op.index].rerun = true;
}

bool PlanCursor::finished() const {
  return std::ranges::all_of(std::span(plan_->actions).subspan(next_action_),
                             [](const Action& action) { return action.verb == Verb::kRelease; });
}

int PlanCursor::PlaceOf(ValueId id) const {
  const auto found = std::ranges::lower_bound(plan_->values, id, {}, &PlannedValue::id);
  if (found == plan_->values.end() || found->id != id) return -1;
  return static_cast<int>(found - plan_->values.begin());
}

int PlanCursor::PlaceOf(OpId producer, int output) const {
  const auto found = places_.find(std::pair(producer, output));
  return found == places_.end() ? -1 : found->second;
}

}  // namespace lowtide::core
