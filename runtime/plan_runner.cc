#include "runtime/plan_runner.h"

#include <algorithm>
#include <utility>

namespace lowtide::core {
namespace {

// A step whose values are this much smaller than planned skips the evictions that it can spare.
constexpr double kClearlySmaller = 0.95;

// Past this many, evictions that had to wait are left to the budget's guard.
constexpr size_t kMaxPostponed = 64;

}  // namespace

PlanRunner::PlanRunner(PlanCursor& cursor, Ledger& ledger, SwapTier* tier)
    : cursor_(cursor), ledger_(ledger), tier_(tier), values_(cursor.plan().values.size()) {
  cursor_.Rewind();
}

PlanRunner::~PlanRunner() { ReleaseHolds(); }

void PlanRunner::ReleaseHolds() {
  for (const TrackedPtr& value : std::exchange(holds_, {})) ledger_.Release(value);
}

void PlanRunner::CatchUp() {
  if (!postponed_.empty()) Run(std::exchange(postponed_, {}));
  Run(cursor_.TakeDue());
}

OpId PlanRunner::BeforeOp(uint64_t signature) {
  CatchUp();
  const OpId op = cursor_.Match(signature);
  if (op) Run(cursor_.TakeUpTo(op));
  return op;
}

void PlanRunner::Bind(OpId op, int output, const TrackedPtr& value) {
  value->producer = op;
  const int place = cursor_.PlaceOf(op, output);
  if (place < 0) return;
  if (value->recipe && cursor_.plan().values[place].method == Method::kRecompute) {
    for (const TrackedPtr& input : value->recipe->inputs) cursor_.MarkAsRerun(input->producer);
  }
  value->place = place;
  values_[place] = value;
  planned_bytes_ += cursor_.plan().values[place].bytes;
  actual_bytes_ += value->bytes;
}

void PlanRunner::Rebind(const TrackedPtr& value) {
  if (value->place >= 0 && value->place < std::ssize(values_)) values_[value->place] = value;
}

int64_t PlanRunner::NeedBytes(OpId op) const {
  // Squared, because attention grows so with the length.
  const double growth = std::max(1.0, Scale());
  const auto planned = static_cast<double>(cursor_.plan().ops[op.index].need_bytes);
  return static_cast<int64_t>(planned * growth * growth);
}

TrackedPtr PlanRunner::Find(ValueId id) const {
  const int place = cursor_.PlaceOf(id);
  return place < 0 ? nullptr : values_[place].lock();
}

void PlanRunner::Run(std::span<const Action> actions) {
  for (size_t i = 0; i < actions.size(); ++i) {
    const TrackedPtr value = Find(actions[i].value);
    if (!value) continue;
    switch (actions[i].verb) {
      case Verb::kHold:
        ledger_.Hold(value);
        holds_.push_back(value);
        break;
      case Verb::kOffload:
      case Verb::kDrop:
        Evict(actions[i], *value);
        break;
      case Verb::kPrefetch:
        ledger_.Prefetch(*value);
        break;
      case Verb::kRecompute:
        // A repeat needs no bytes of its own: its readers get the original.
        if (!value->armed || ledger_.StandIn(value) != value) break;
        // The rerun's own claim keeps these until it is done, and it may then work in place.
        for (size_t j = i + 1; j < actions.size() && actions[j].verb == Verb::kRelease; ++j) {
          const TrackedPtr source = Find(actions[j].value);
          if (source && source->readers > 0) ledger_.Release(source);
        }
        ledger_.Obtain(value);
        break;
      case Verb::kRelease:
        ledger_.Release(value);
        break;
    }
  }
}

void PlanRunner::Evict(const Action& action, Tracked& value) {
  if (!value.held || (!value.copy && EvictedEnough())) return;
  if (value.InProgram()) {
    if (postponed_.size() < kMaxPostponed) postponed_.push_back(action);
  } else if (action.verb == Verb::kOffload) {
    if (tier_ != nullptr) ledger_.Offload(value, *tier_);
  } else if (ledger_.Drop(value, {})) {
    dropped_bytes_ += value.bytes;
  }
}

double PlanRunner::Scale() const {
  if (planned_bytes_ == 0) return 1;
  return static_cast<double>(actual_bytes_) / static_cast<double>(planned_bytes_);
}

bool PlanRunner::EvictedEnough() const {
  const double scale = Scale();
  if (scale > kClearlySmaller) return false;
  const Plan& plan = cursor_.plan();
  const double growth = scale * static_cast<double>(plan.unplanned_peak_bytes - plan.start_bytes);
  return plan.start_bytes + static_cast<int64_t>(growth) - dropped_bytes_ <= plan.peak_bytes;
}

}  // namespace lowtide::core
