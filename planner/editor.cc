#include "planner/editor.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace lowtide::core {
namespace {

// Copies are booked as if they took this much longer, since real ones vary.
constexpr double kCopySlack = 1.05;
// Enough to reach from a saved value back to the saved ones before it.
constexpr int kMostStages = 32;

}  // namespace

Editor::Editor(const Step& step, Means means) : layout_(step), means_(means) {
  IdVector<ValueId, uint8_t> read(step.values.size());
  for (const StepOp& op : step.ops) {
    if (std::ranges::none_of(op.outputs,
                             [&](ValueId id) { return Allows(id, Tactic::kRecompute); })) {
      continue;
    }
    for (const ValueId input : op.inputs) read[input] = 1;
  }
  for (ValueId id(0); id < step.values.end_id(); ++id.index) {
    if ((step.values[id].saved || read[id] != 0) &&
        (Allows(id, Tactic::kRecompute) || Allows(id, Tactic::kSwap))) {
      evictable_.push_back(id);
    }
  }
}

bool Editor::Allows(ValueId value, Tactic tactic) const {
  const StepValue& facts = step().values[value];
  if (tactic == Tactic::kKeep) return true;
  if (tactic == Tactic::kRecompute || tactic == Tactic::kReplay)
    return means_.recompute && facts.recomputable;
  return facts.swappable && facts.bytes <= means_.host_limit_bytes &&
         (tactic == Tactic::kSwap || step().asynchronous);
}

Tactic Editor::TacticAt(ValueId value, Slot slot) const {
  const Absence* absence = layout_.AbsenceAt(value, slot);
  if (absence == nullptr) return Tactic::kKeep;
  if (absence->method == Method::kRecompute) return Tactic::kRecompute;
  return absence->hidden ? Tactic::kHiddenSwap : Tactic::kSwap;
}

void Editor::Put(ValueId value, Slot slot, std::optional<Eviction> eviction) {
  const Range gap = layout_.GapAt(value, slot);
  if (gap.empty()) return;
  Evictions evictions;
  for (const Eviction& other : layout_.evictions(value)) {
    if (!gap.contains(other.slot)) evictions.push_back(other);
  }
  if (eviction) {
    // If a new rerun splits the gap, the value stays away until then, and is kept from there on.
    eviction->slot = gap.begin;
    evictions.push_back(*eviction);
  }
  layout_.Set(value, std::move(evictions));
}

Booking Editor::FindBooking(ValueId value, Range gap) const {
  const StepValue& facts = step().values[value];
  const double out_seconds = facts.out_seconds * kCopySlack;
  Booking booking;
  booking.out_seconds = out_.FirstFit(step().ops[OpAt(gap.begin)].start_seconds, out_seconds);
  booking.in_seconds = step().seconds;
  booking.away = {step().SlotAfter(booking.out_seconds + out_seconds), gap.end};
  if (const OpId back = layout_.NeededAt(value, gap)) {
    booking.in_seconds = in_.LastFit(step().ops[back].start_seconds, facts.in_seconds * kCopySlack);
    booking.away.end = step().SlotBefore(booking.in_seconds);
  }
  return booking;
}

void Editor::Book(ValueId value, const Booking& booking) {
  const StepValue& facts = step().values[value];
  out_.Book(booking.out_seconds, facts.out_seconds * kCopySlack);
  in_.Book(booking.in_seconds, facts.in_seconds * kCopySlack);
}

void Editor::Rebook() {
  out_.Clear();
  in_.Clear();
  std::ranges::sort(ever_booked_);
  ever_booked_.erase(std::unique(ever_booked_.begin(), ever_booked_.end()), ever_booked_.end());
  work_ += std::ssize(ever_booked_) / 8;
  for (const ValueId id : ever_booked_) {
    Evictions in_effect;
    for (const Eviction& eviction : layout_.evictions(id)) {
      if (!eviction.booking.away.empty()) {
        if (TacticAt(id, eviction.slot) != Tactic::kHiddenSwap) continue;
        Book(id, eviction.booking);
      }
      in_effect.push_back(eviction);
    }
    layout_.Set(id, std::move(in_effect));
  }
  layout_.Settle();
}

bool Editor::Make(const Move& move, absl::FunctionRef<bool()> more) {
  ++work_;
  const Range gap = layout_.GapAt(move.value, move.slot);
  if (gap.empty() || !Allows(move.value, move.tactic)) return false;
  if (move.tactic == Tactic::kKeep) {
    Keep(move, more);
  } else if (move.tactic == Tactic::kRecompute) {
    Recompute(move, gap, more);
  } else if (move.tactic == Tactic::kReplay) {
    if (!Replay(move.value, gap)) return false;
    more();
  } else {
    Eviction swap{.method = Method::kSwap};
    if (move.tactic == Tactic::kHiddenSwap) {
      swap.booking = FindBooking(move.value, gap);
      if (swap.booking.away.empty()) return false;
    }
    Put(move.value, move.slot, swap);
    layout_.Settle();
    more();
  }
  return true;
}

void Editor::Commit(const Move& move, int stages) {
  const bool made = Make(move, [&stages] { return --stages > 0; });
  if (!made || move.tactic != Tactic::kHiddenSwap) return;
  Book(move.value, layout_.evictions(move.value).back().booking);
  ever_booked_.push_back(move.value);
}

void Editor::Keep(const Move& move, absl::FunctionRef<bool()> more) {
  const Absence* absence = layout_.AbsenceAt(move.value, move.slot);
  const OpId back = absence != nullptr ? absence->back : OpId();
  Put(move.value, move.slot, std::nullopt);
  layout_.Settle();
  if (!more() || !back) return;
  const size_t before = layout_.Checkpoint();
  for (const ValueId other : step().ops[step().values[move.value].producer].outputs) {
    if (const Absence* shared = layout_.RecomputedAt(other, back))
      Put(other, shared->gap.begin, std::nullopt);
  }
  layout_.Settle();
  if (layout_.Checkpoint() > before) more();
}

void Editor::Recompute(const Move& move, Range gap, absl::FunctionRef<bool()> more) {
  struct Source {
    double msps = 0;
    ValueId value;
    Slot slot = 0;
  };
  absl::InlinedVector<Source, 8> open = {{0, move.value, gap.end - 1}};
  for (int stage = 0; stage < kMostStages && !open.empty();) {
    const auto best = std::ranges::max_element(open, {}, &Source::msps);
    const Source source = *best;
    open.erase(best);
    if (stage > 0 && TacticAt(source.value, source.slot) != Tactic::kKeep) continue;
    ++stage;
    const StepOp& op = step().ops[step().values[source.value].producer];
    Put(source.value, source.slot, Eviction{});
    // The rerun makes the other outputs anyway. Small ones are not worth the actions.
    for (const ValueId other : op.outputs) {
      if (other != source.value && Allows(other, Tactic::kRecompute) &&
          8 * step().values[other].bytes >= step().values[source.value].bytes &&
          TacticAt(other, source.slot) == Tactic::kKeep &&
          layout_.GapAt(other, source.slot).begin < source.slot) {
        Put(other, source.slot, Eviction{});
      }
    }
    layout_.Settle();
    if (!more()) return;

    const Absence* absence = layout_.AbsenceAt(source.value, source.slot);
    if (absence == nullptr || !absence->back) continue;
    const Slot before = ActionSlot(absence->back) - 1;
    for (const ValueId input : op.inputs) {
      const StepValue& facts = step().values[input];
      if (!Allows(input, Tactic::kRecompute) || facts.freed >= absence->back ||
          layout_.GapAt(input, before).empty()) {
        continue;
      }
      const double price = step().ops[facts.producer].rerun_price;
      open.push_back({static_cast<double>(facts.bytes) / price, input, before});
    }
  }
}

void Editor::Append(ValueId value, const Eviction& eviction) {
  Evictions evictions;
  for (const Eviction& other : layout_.evictions(value)) {
    if (other.slot != eviction.slot) evictions.push_back(other);
  }
  evictions.push_back(eviction);
  layout_.Set(value, std::move(evictions));
}

// Arranges for `source` to be read at `at` without staying any longer. Returns whether that takes a
// rerun.
bool Editor::ReplaySource(ValueId source, OpId at) {
  const Absence* absence = layout_.AbsenceAt(source, ActionSlot(at));
  if (absence == nullptr) {
    const Slot end = layout_.LifeEnd(source);
    if (end > ActionSlot(at) || !Allows(source, Tactic::kRecompute)) return false;
    Append(source, {.slot = end});
    return end < ActionSlot(at);
  }
  if (absence->back == at || !absence->away.contains(ActionSlot(at))) return false;
  Append(source, {.slot = OpSlot(at), .method = absence->method});
  return absence->method == Method::kRecompute;
}

bool Editor::Replay(ValueId value, Range gap) {
  const OpId at = layout_.NeededAt(value, gap);
  if (!at) return false;
  Put(value, gap.begin, Eviction{});
  absl::flat_hash_set<ValueId> seen = {value};
  for (std::vector<ValueId> open = {value}; !open.empty(); ++work_) {
    const StepOp& op = step().ops[step().values[open.back()].producer];
    open.pop_back();
    for (const ValueId input : op.inputs) {
      if (seen.insert(input).second && ReplaySource(input, at)) open.push_back(input);
    }
    // Its other outputs should wait for the rerun that they had.
    for (const ValueId output : op.outputs) {
      const Absence* absence = layout_.AbsenceAt(output, ActionSlot(at));
      if (absence != nullptr && absence->method == Method::kRecompute && !seen.contains(output) &&
          absence->back == OpAt(absence->gap.end)) {
        Append(output, {.slot = absence->gap.begin, .alone = true});
      }
    }
  }
  layout_.Settle();
  return true;
}

void Editor::Load(const Choices& choices) {
  for (const ValueId id : evictable_) layout_.Set(id, {});
  ever_booked_.clear();
  for (const auto& [id, evictions] : choices) {
    layout_.Set(id, evictions);
    if (std::ranges::any_of(evictions, [](const Eviction& e) { return !e.booking.away.empty(); })) {
      ever_booked_.push_back(id);
    }
  }
  layout_.Settle();
  while (layout_.faulty()) {
    for (const StepOp& op : step().ops) {
      if (std::ranges::none_of(op.inputs, [&](ValueId id) { return layout_.faulty(id); })) continue;
      for (const ValueId output : op.outputs) layout_.Set(output, {});
    }
    layout_.Settle();
  }
  Rebook();
  layout_.ForgetHistory();
}

}  // namespace lowtide::core
