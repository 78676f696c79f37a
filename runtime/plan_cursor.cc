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
  familiar_ = true;
}

OpId PlanCursor::Match(const Signature& signature) {
  const uint64_t trail = Extend(trail_, signature.hash);
  OpId match = next_;
  if (!Expects(signature)) {
    familiar_ = false;
    const auto found = ops_by_trail_.find(trail);
    if (found == ops_by_trail_.end()) return {};
    const auto nearest = std::ranges::lower_bound(found->second, OpId(next_.index - kMaxStepsBack));
    if (nearest == found->second.end()) return {};
    match = *nearest;
  }
  Pass(match, signature);
  return match;
}

bool PlanCursor::Skim(const Signature& signature) {
  if (!Expects(signature)) return false;
  const Role& role = RoleOf(next_);
  const bool due = next_action_ < plan_->actions.size() && plan_->actions[next_action_].op <= next_;
  if (due || role.named || role.rerun || !role.inputs.empty()) return false;
  Extend(trail_, signature.hash);
  Pass(next_, signature);
  return true;
}

bool PlanCursor::Expects(const Signature& signature) const {
  return next_.index < std::ssize(plan_->ops) &&
         plan_->ops[next_.index].signature == signature.hash;
}

void PlanCursor::Pass(OpId op, const Signature& signature) {
  int64_t& most_elements = roles_[op.index].most_elements;
  familiar_ &= signature.elements <= most_elements;
  most_elements = std::max(most_elements, signature.elements);
  next_ = OpId(op.index + 1);
  // A step goes through far more memory than a core's cache holds before it is here again.
  __builtin_prefetch(plan_->ops.data() + next_.index);
  __builtin_prefetch(roles_.data() + next_.index);
  __builtin_prefetch(reinterpret_cast<const char*>(roles_.data() + next_.index + 1) - 1);
}

void PlanCursor::NoteSave(OpId origin) {
  if (next_.index >= std::ssize(roles_)) return;
  if (origin.index >= std::ssize(roles_)) origin = {};  // It is of an earlier plan.
  auto& saved = roles_[next_.index].saved;
  if (std::ranges::count(saved, origin) == 0) saved.push_back(origin);
}

bool PlanCursor::IgnoresSave() const {
  return familiar_ && next_.index < std::ssize(roles_) &&
         std::ranges::all_of(
             RoleOf(next_).saved,
             [&](OpId origin) { return origin && !RoleOf(origin).named && !RoleOf(origin).rerun; });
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
