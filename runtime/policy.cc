#include "runtime/policy.h"

#include <algorithm>
#include <utility>

namespace lowtide::core {
namespace {

// A step whose values are this much smaller than planned skips the evictions that it can spare.
constexpr double kClearlySmaller = 0.95;

// Past this many, evictions that had to wait are left to be made on demand.
constexpr size_t kMaxPostponed = 64;

}  // namespace

Policy::Policy(std::shared_ptr<const Plan> plan, Pager& pager, Lineage& lineage)
    : cursor_(std::move(plan)),
      pager_(pager),
      lineage_(lineage),
      bindings_(cursor_.plan().values.size()) {}

void Policy::Rewind(OpId op) {
  ReleaseHolds();
  cursor_.Rewind(op);
  for (size_t place = 0; place < bindings_.size(); ++place) {
    if (plan().values[place].producer >= op) bindings_[place] = {};
  }
  postponed_.clear();
  planned_bytes_ = actual_bytes_ = dropped_bytes_ = 0;
}

void Policy::ReleaseHolds() {
  for (const TrackedPtr& value : std::exchange(holds_, {})) lineage_.Release(value);
}

void Policy::CatchUp() {
  if (!postponed_.empty()) Run(std::exchange(postponed_, {}));
  Run(cursor_.TakeDue());
  if (!wanted_.empty()) Prefetch();
}

OpId Policy::BeforeOp(const Signature& signature) {
  CatchUp();
  const OpId op = cursor_.Match(signature);
  if (op) Run(cursor_.TakeUpTo(op));
  return op;
}

void Policy::BindInputs(OpId op, std::span<const Operand> operands) {
  const auto& wanted = cursor_.RoleOf(op).inputs;
  if (wanted.empty()) return;
  absl::InlinedVector<const Operand*, 4> inputs;
  for (const Operand& operand : operands) {
    if (operand.input) inputs.push_back(&operand);
  }
  for (const auto& [input, place] : wanted) {
    if (input < std::ssize(inputs)) bindings_[place].buffer = inputs[input]->buffer;
  }
}

void Policy::BindOutput(OpId op, int output, const TrackedPtr& value) {
  value->producer = op;
  if (!value->origin && !value->external) value->origin = op;
  const int place = cursor_.PlaceOf(op, output);
  if (place < 0) return;
  if (value->origin) cursor_.MarkAsNamed(value->origin);  // It may be saved before it is this one.
  if (value->recipe && plan().values[place].method == Method::kRecompute) {
    MarkSources(*value->recipe);
  }
  value->place = place;
  bindings_[place] = {value, value->buffer};
  planned_bytes_ += plan().values[place].bytes;
  actual_bytes_ += value->bytes;
}

// To be recorded, an op needs its inputs tracked from their start. One that repeats another, or
// works in place, needs their recipes too.
void Policy::MarkSources(const Recipe& last) {
  absl::InlinedVector<const Recipe*, 4> work = {&last};
  while (!work.empty()) {
    const Recipe& recipe = *work.back();
    work.pop_back();
    const auto needs_recipe = [&](int input) {
      return (recipe.shortcut && recipe.shortcut->repeats) ||
             std::ranges::count(recipe.outputs, input, &Recipe::Output::overwritten_input) > 0;
    };
    for (int index = 0; const TrackedPtr& input : recipe.inputs) {
      cursor_.MarkAsRerun(input->producer);
      if (input->origin) cursor_.MarkAsNamed(input->origin);
      if (needs_recipe(index++) && input->recipe) work.push_back(input->recipe.get());
    }
  }
}

void Policy::BindLasting(ValueId id, const BufferPtr& buffer) {
  if (const int place = cursor_.PlaceOf(id); place >= 0) bindings_[place].buffer = buffer;
}

void Policy::Rebind(const TrackedPtr& value) {
  if (value->place >= 0 && value->place < std::ssize(bindings_)) {
    bindings_[value->place].value = value;
  }
}

TrackedPtr Policy::Find(ValueId id) const {
  const int place = cursor_.PlaceOf(id);
  return place < 0 ? nullptr : bindings_[place].value.lock();
}

void Policy::Run(std::span<const Action> actions) {
  for (size_t i = 0; i < actions.size(); ++i) {
    const int place = cursor_.PlaceOf(actions[i].value);
    if (place < 0) continue;
    const TrackedPtr value = bindings_[place].value.lock();
    const BufferPtr buffer =
        value && value->buffer ? value->buffer : bindings_[place].buffer.lock();
    switch (actions[i].verb) {
      case Verb::kHold:
        if (!value) break;
        lineage_.Hold(value);
        holds_.push_back(value);
        break;
      case Verb::kOffload:
      case Verb::kDrop:
        if (buffer) Evict(actions[i], value, buffer);
        break;
      case Verb::kPrefetch:
        std::erase_if(postponed_,
                      [&](const Action& late) { return late.value == actions[i].value; });
        wanted_.push_back(buffer);
        Prefetch();
        break;
      case Verb::kRecompute:
        // A repeat needs no bytes of its own: its readers get the original.
        if (!value || !value->armed || lineage_.StandIn(value) != value) break;
        // The rerun's own claim keeps these until it is done, and it may then work in place.
        for (size_t j = i + 1; j < actions.size() && actions[j].verb == Verb::kRelease; ++j) {
          const TrackedPtr source = Find(actions[j].value);
          if (source && source->readers > 0) lineage_.Release(source);
        }
        lineage_.Obtain(value);
        break;
      case Verb::kRelease:
        if (value) lineage_.Release(value);
        break;
    }
  }
}

void Policy::Evict(const Action& action, const TrackedPtr& value, const BufferPtr& buffer) {
  const bool copied = buffer->home != nullptr;
  if (buffer->place == Place::kGone || (!copied && EvictedEnough())) return;
  const bool idle = value && Lineage::Idle(*value);
  if (idle) pager_.Revoke(*buffer, Lease::kAlias);
  bool safe = idle;
  if (pages() && action.verb == Verb::kOffload) safe = true;
  if (pages() && action.verb == Verb::kDrop && copied) {
    safe = safe || buffer->place != Place::kLeaving || ReachScope::current() == Reach::kAll;
  }
  if (!safe) {
    const bool may_become_safe = copied || (value && value->held);
    if (may_become_safe && postponed_.size() < kMaxPostponed) postponed_.push_back(action);
  } else if (action.verb == Verb::kOffload) {
    pager_.Offload(*buffer);
  } else if (copied ? pager_.Evict(*buffer) : lineage_.Drop(*value, {})) {
    dropped_bytes_ += buffer->counted_bytes;
  }
}

// Being early is not worth an eviction that the plan does not have.
void Policy::Prefetch() {
  const ReachScope reach(pages() && ReachScope::current() == Reach::kAll ? Reach::kStale
                                                                         : Reach::kNothing);
  for (; !wanted_.empty(); wanted_.pop_front()) {
    const BufferPtr buffer = wanted_.front().lock();
    if (buffer && pager_.Movable(*buffer) && !pager_.Prefetch(*buffer)) return;
  }
}

bool Policy::EvictedEnough() const {
  if (pages() || planned_bytes_ == 0) return false;
  const double scale = static_cast<double>(actual_bytes_) / static_cast<double>(planned_bytes_);
  if (scale > kClearlySmaller) return false;
  const Plan& plan = cursor_.plan();
  const double growth = scale * static_cast<double>(plan.unplanned_peak_bytes - plan.start_bytes);
  return plan.start_bytes + static_cast<int64_t>(growth) - dropped_bytes_ <= plan.peak_bytes;
}

}  // namespace lowtide::core
