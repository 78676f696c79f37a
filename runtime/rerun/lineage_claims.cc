// Lineage: keeps claimed values obtainable as they are dropped and recomputed.

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <queue>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "runtime/hooks/autograd.h"
#include "runtime/rerun/lineage.h"

namespace lowtide::core {
namespace {

// One rerun of a compiled block brings back all that the block saved, so it counts for less.
constexpr int64_t kRegionDiscount = 3;

int RerunsInThisPass(const Recipe& recipe) {
  return recipe.reruns_pass == CurrentBackwardPass() ? recipe.reruns : 0;
}

}  // namespace

// Whether the bytes that Lowtide has of it, or could take from the program, will stay right.
bool Lineage::IsSource(const Tracked& value) const {
  return Trusted(value) && !value.refilled && value.buffer->streams.size() == 1 &&
         value.buffer->streams[0] == compute_;
}

void Lineage::Save(Claim& claim, TrackedPtr value) {
  value->saves.push_back(&claim);
  Keep(*value);
  claim.value = std::move(value);
}

void Lineage::Unsave(Claim& claim) {
  const TrackedPtr value = std::move(claim.value);
  value->saves.erase(std::ranges::find(value->saves, &claim));
  Account(*value);
  Settle(*value);
  // Now, while it is in the processor's cache, and not in a later Sweep.
  if (!value->claimed() && !value->present()) Unbind(*value);
}

void Lineage::Hold(const TrackedPtr& value) {
  if (value->present() ? !IsSource(*value) : !value->claimed()) return;
  value->planned = true;
  if (value->present()) Keep(*value);
}

void Lineage::Release(const TrackedPtr& value) {
  value->planned = false;
  Settle(*value);
}

bool Lineage::Pin(Tracked& value) {
  if (!IsSource(value)) return false;
  ++value.readers;
  Keep(value);
  return true;
}

void Lineage::Unpin(Tracked& value) {
  --value.readers;
  Account(value);
  Settle(value);
}

// Takes a reference to a value that is present, which then needs its recipe no more.
void Lineage::Keep(Tracked& value) {
  value.held = value.Find();
  Account(value);
  Disarm(value);
}

// To be called while the value's storage is still held, if it was.
void Lineage::Account(Tracked& value) {
  const bool away = !value.saves.empty() && !value.held;
  if (away != std::exchange(value.away, away)) away_bytes_ += away ? value.bytes : -value.bytes;
  if (value.held && value.saves.empty() && !value.weight) {
    held_unsaved_.insert(&value);
  } else if (!held_unsaved_.empty()) {
    held_unsaved_.erase(&value);
  }
  if (const BufferPtr buffer = value.buffer) pager_.Guard(*buffer, value.held && value.readers > 0);
}

int64_t Lineage::SavingBytes() const {
  int64_t bytes = away_bytes_;
  for (const Tracked* value : held_unsaved_) bytes -= value->InProgram() ? 0 : value->bytes;
  return bytes;
}

// Frees what no claim needs any more: `value`, and then whatever only it was relying on.
void Lineage::Settle(Tracked& value) {
  if (value.claimed()) return;
  const c10::Storage last = std::exchange(value.held, {});
  Account(value);
  Disarm(value);
}

void Lineage::Disarm(Tracked& value) {
  if (!value.armed) return;
  absl::InlinedVector<Tracked*, 8> work = {&value};
  while (!work.empty()) {
    Tracked& output = *work.back();
    work.pop_back();
    output.armed = false;
    --armed_values_;
    if (--output.recipe->dependents > 0) continue;
    for (const TrackedPtr& input : output.recipe->inputs) {
      if (--input->readers > 0) continue;
      if (input->claimed()) {
        Account(*input);
      } else if (input->armed) {
        work.push_back(input.get());
      } else {
        Settle(*input);
      }
    }
  }
}

bool Lineage::Survey(Tracked& value, const RerunLimits& limits, Closure& closure) {
  if (!Intact(value)) return false;  // Its recipe would not give what raw code has left in it.
  const uint64_t survey = ++surveys_;
  const bool bounded = limits.bytes != RerunLimits().bytes;
  int64_t bytes = 0;
  for (std::vector<Tracked*> work = {&value}; !work.empty();) {
    Tracked& output = *work.back();
    work.pop_back();
    if (!output.recipe) return false;
    if (!output.armed) closure.arm.push_back(&output);
    Recipe& recipe = *output.recipe;
    if (std::exchange(recipe.survey, survey) == survey) continue;
    const int64_t discount = recipe.is_region() ? kRegionDiscount : 1;
    for (const Recipe::Output& made : recipe.outputs) {
      bytes += made.overwritten_input < 0 ? static_cast<int64_t>(made.bytes) / discount : 0;
    }
    if (bytes > limits.bytes || RerunsInThisPass(recipe) >= limits.reruns) return false;

    for (const TrackedPtr& input : recipe.inputs) {
      if (input->armed) {
        if (bounded) work.push_back(input.get());  // It is sound already, but its reruns count.
      } else if (!input->claimed() && input->recipe &&
                 (input->bytes > limits.hold_bytes || !IsSource(*input))) {
        work.push_back(input.get());
      } else if (!IsSource(*input)) {
        return false;
      } else if (!input->claimed()) {
        closure.hold.push_back(input.get());
      }
    }
  }
  return true;
}

bool Lineage::Drop(Tracked& value, const RerunLimits& limits) {
  if (!Idle(value) || !value.buffer || value.buffer->lease == Lease::kWork ||
      value.buffer->lease == Lease::kLife || value.buffer->streams.size() > 1) {
    return false;
  }
  Closure closure;
  if (!Survey(value, limits, closure)) return false;
  for (Tracked* source : closure.hold) Keep(*source);
  for (Tracked* output : closure.arm) {
    if (std::exchange(output->armed, true)) continue;
    ++armed_values_;
    if (output->recipe->dependents++ > 0) continue;
    for (const TrackedPtr& input : output->recipe->inputs) {
      if (input->readers++ == 0) Account(*input);
    }
  }
  const c10::Storage last = std::exchange(value.held, {});
  Account(value);
  return true;
}

c10::Storage Lineage::Obtain(const TrackedPtr& value) {
  if (value->armed) Recompute(*value);
  return value->Find();
}

TrackedPtr Lineage::StandIn(const TrackedPtr& value) const {
  const Recipe* recipe = value->armed && shares_repeats_ ? value->recipe.get() : nullptr;
  if (recipe == nullptr || !recipe->shortcut || !recipe->shortcut->repeats) return value;
  return Intact(*recipe->inputs[0]) ? recipe->inputs[0] : value;
}

// Reruns the earliest recipe first, as the program did, so that few values wait at any moment.
// Making room for one rerun may evict the result of another, so what is missing is asked anew.
void Lineage::Recompute(Tracked& value) {
  const c10::StreamGuard on_compute(compute_);
  const ScopedRange range(backend_, "lowtide recompute");
  const auto later = [](const auto& a, const auto& b) { return a->sequence > b->sequence; };
  using RecipePtr = std::shared_ptr<Recipe>;
  std::priority_queue<RecipePtr, std::vector<RecipePtr>, decltype(later)> wanted(later);
  wanted.push(value.recipe);
  while (!wanted.empty()) {
    const RecipePtr recipe = wanted.top();
    const size_t waiting = wanted.size();
    if (recipe->dependents > 0) {
      for (const TrackedPtr& listed : recipe->inputs) {
        const TrackedPtr input = StandIn(listed);
        if (input->armed && !Trusted(*input)) wanted.push(input->recipe);
      }
    }
    if (wanted.size() > waiting) continue;
    wanted.pop();
    if (recipe->dependents > 0) Rerun(*recipe);
  }
}

void Lineage::Rerun(Recipe& recipe) {
  // Having these references keeps the inputs from being dropped to make room.
  absl::InlinedVector<c10::Storage, 4> storages;
  for (const TrackedPtr& listed : recipe.inputs) {
    const TrackedPtr input = StandIn(listed);
    const bool intact = Intact(*input);
    storages.push_back(input->Find());
    TORCH_INTERNAL_ASSERT(intact && storages.back(), "Lowtide has lost the source of a rerun.");
  }

  // An op works in place again only on a value that nothing else will read.
  for (const Recipe::Output& output : recipe.outputs) {
    if (output.overwritten_input < 0) continue;
    Tracked& input = *recipe.inputs[output.overwritten_input];
    c10::Storage& storage = storages[output.overwritten_input];
    if (input.readers == 1 && input.saves.empty() && !input.planned && input.held &&
        storage.use_count() == 2) {
      Unbind(input);
    } else {
      storage = pager_.Clone(*pager_.Find(storage));
    }
  }
  const absl::InlinedVector<c10::Storage, 4> made = Run(recipe, storages);
  recipe.reruns = RerunsInThisPass(recipe) + 1;
  recipe.reruns_pass = CurrentBackwardPass();

  for (size_t i = 0; i < made.size(); ++i) {
    const TrackedPtr output = recipe.outputs[i].value.lock();
    if (!output || !output->armed) continue;
    // The program may still have the first one; if it may change that, the two part here.
    if (output->present() && !Trusted(*output)) Succeed(output);
    if (!output->present()) {
      const BufferPtr buffer = pager_.Find(made[i]);
      Bind(*output, made[i], buffer ? buffer : pager_.Adopt(made[i], Pager::Origin::kForward));
      recomputed_bytes_ += output->bytes;
    }
    Keep(*output);
  }
}

absl::InlinedVector<c10::Storage, 4> Lineage::Run(const Recipe& recipe,
                                                  std::span<const c10::Storage> storages) {
  struct Loan {
    BufferPtr buffer;
    bool written;
  };
  absl::InlinedVector<Loan, 4> loans;
  const absl::Cleanup give_back = [&] {
    for (const Loan& loan : loans) pager_.GiveBack(*loan.buffer, loan.written);
  };
  for (int index = 0; index < std::ssize(storages); ++index) {
    BufferPtr buffer = pager_.Find(storages[index]);
    if (!buffer) continue;
    pager_.Borrow(*buffer);
    loans.push_back(
        {std::move(buffer),
         std::ranges::count(recipe.outputs, index, &Recipe::Output::overwritten_input) > 0});
  }
  for (const Loan& loan : loans) {
    pager_.Present(*loan.buffer, compute_, loan.written, /*wanted=*/true);
  }
  return recipe.Run(storages);
}

}  // namespace lowtide::core
