#include "planner/greedy.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace lowtide::core {
namespace {

constexpr double kNoSeconds = 1e-9;

struct Candidate {
  double score = 0;
  double hope = 0;  // The score that it would have with no side effects.
  Move move;

  // Ties go to earlier values, which are away for longer.
  bool operator<(const Candidate& other) const {
    return std::tie(score, other.move.value, other.move.slot, other.move.tactic) <
           std::tie(other.score, move.value, move.slot, move.tactic);
  }
};

// The least time that a move can add, were the value kept now.
double LeastPrice(const Step& step, const Move& move) {
  const StepValue& value = step.values[move.value];
  if (move.tactic == Tactic::kRecompute || move.tactic == Tactic::kReplay)
    return step.ops[value.producer].rerun_price;
  if (move.tactic == Tactic::kKeep) return 0;
  const double share = move.tactic == Tactic::kHiddenSwap ? step.copy_interference : 1;
  return (value.out_seconds + value.in_seconds) * share * step.device_weight +
         2 * step.launch_seconds * step.host_weight;
}

// Scoring a move means making it and taking it back. So moves wait in a heap under an estimate,
// and only those that come to the top are scored.
class Fitter {
 public:
  Fitter(Editor& editor, int64_t limit_bytes)
      : editor_(editor), layout_(editor.layout()), limit_bytes_(limit_bytes) {}

  int64_t over_bytes() const { return layout_.device().peak() - limit_bytes_; }

  // Replays are slow to score and of use only at tight limits, so they wait until the other moves
  // run
  // out, or a swap would stall the step.
  bool Tighten() { return !std::exchange(tight_, true); }

  // Picks until the estimates are out of date. Returns whether another round may help.
  bool Round(std::span<const ValueId> scope, int64_t deadline) {
    constexpr double kCloseEnough = 0.9;
    constexpr int kDrift = 4;
    editor_.Rebook();
    excess_ = layout_.device().Above(limit_bytes_);
    heap_.clear();
    for (const ValueId value : scope) Propose(value);
    std::make_heap(heap_.begin(), heap_.end());

    const int64_t first_over_bytes = over_bytes();
    double first_score = 0;
    bool picked = false;
    while (!heap_.empty() && over_bytes() > first_over_bytes / kDrift &&
           editor_.work() < deadline) {
      if (heap_.front().score < first_score / kDrift) break;
      std::pop_heap(heap_.begin(), heap_.end());
      Candidate candidate = heap_.back();
      heap_.pop_back();
      const auto [score, stages, free] = Score(candidate.move);
      luck_[Key(candidate.move)] = score / candidate.hope;
      if (score <= 0) continue;
      if (!heap_.empty() && score < kCloseEnough * heap_.front().score) {
        candidate.score = score;
        heap_.push_back(candidate);
        std::push_heap(heap_.begin(), heap_.end());
        continue;
      }
      if (candidate.move.tactic == Tactic::kSwap && editor_.step().asynchronous && Tighten())
        return true;
      editor_.Commit(candidate.move, stages);
      excess_ = layout_.device().Above(limit_bytes_);
      picked = true;
      if (first_score == 0 && !free) first_score = std::min(score, candidate.hope);
    }
    return picked;
  }

 private:
  struct Scored {
    double score = 0;
    int stages = 0;
    bool free = false;
  };

  static int64_t Key(const Move& move) {
    return int64_t{move.value.index} * std::ssize(kTactics) + static_cast<int>(move.tactic);
  }

  double ShareOver(Range range) const {
    return static_cast<double>(layout_.device().Above(limit_bytes_, range).slots) /
           static_cast<double>(excess_.slots);
  }

  double UsefulBytes(ValueId value) const {
    return static_cast<double>(
        std::clamp<int64_t>(editor_.step().values[value].bytes, 1, over_bytes()));
  }

  void Propose(ValueId value) {
    const Step& step = editor_.step();
    for (const Range gap : layout_.Gaps(value)) {
      editor_.Charge(1);
      const Tactic now = editor_.TacticAt(value, gap.begin);
      if (now == Tactic::kSwap) continue;
      // Keeping a value helps where its rerun, or the reruns that this brings forward, are in the
      // way.
      const double share = ShareOver(
          {ActionSlot(OpAt(gap.begin)), now == Tactic::kRecompute ? step.slots() : gap.end + 1});
      if (share == 0) continue;
      for (const Tactic tactic : kTactics) {
        if (tactic == now || !editor_.Allows(value, tactic)) continue;
        if (tactic == Tactic::kKeep && now != Tactic::kRecompute) continue;
        if (tactic == Tactic::kReplay && (!tight_ || now == Tactic::kRecompute)) continue;
        const Move move{value, gap.begin, tactic};
        double helped = share;
        if (tactic == Tactic::kHiddenSwap) {
          helped = ShareOver(editor_.FindBooking(value, gap).away);
        }
        if (now == Tactic::kRecompute) {
          helped = std::min(helped, ShareOver({ActionSlot(OpAt(gap.end)), step.slots()}));
          if (tactic == Tactic::kSwap) helped = share;
        }
        if (helped > 0) Add(move, helped);
      }
    }
  }

  void Add(const Move& move, double share) {
    constexpr double kLeastLuck = 0.02;
    const double price = std::max(LeastPrice(editor_.step(), move), kActionSeconds);
    const double hope = UsefulBytes(move.value) * share / price;
    double score = hope;
    if (const auto luck = luck_.find(Key(move)); luck != luck_.end()) {
      score *=
          std::clamp(1.5 * luck->second, move.tactic == Tactic::kKeep ? 1e-4 : kLeastLuck, 1.0);
    }
    heap_.push_back({score, hope, move});
  }

  Scored Score(const Move& move) {
    Scored best;
    if (editor_.TacticAt(move.value, move.slot) == move.tactic) return best;
    const size_t checkpoint = layout_.Checkpoint();
    const double seconds = layout_.seconds();
    const double most_bytes = 2 * UsefulBytes(move.value);
    int stage = 0;
    editor_.Make(move, [&] {
      ++stage;
      editor_.Charge(1);
      const double added = std::max(layout_.seconds() - seconds, kNoSeconds);
      if (editor_.valid()) {
        const double freed = excess_.byte_slots - layout_.device().Above(limit_bytes_).byte_slots;
        const double score = freed / static_cast<double>(excess_.slots) / added;
        if (freed > 1e-12 * excess_.byte_slots && score > best.score) {
          best = {score, stage, added == kNoSeconds};
        }
      }
      return most_bytes / added > best.score;
    });
    layout_.RollBack(checkpoint);
    return best;
  }

  Editor& editor_;
  Layout& layout_;
  int64_t limit_bytes_;
  bool tight_ = false;
  Excess excess_;
  std::vector<Candidate> heap_;
  absl::flat_hash_map<int64_t, double> luck_;  // A move's last score, as a share of its hope.
};

struct Saving {
  double seconds = 0;
  int stages = 0;
};

// The most time that `move` can save while the layout fits.
Saving TrySaving(Editor& editor, const Move& move, int64_t limit_bytes) {
  Layout& layout = editor.layout();
  const size_t checkpoint = layout.Checkpoint();
  const double seconds = layout.seconds();
  Saving best;
  int stage = 0;
  editor.Make(move, [&] {
    ++stage;
    const double saved = seconds - layout.seconds();
    if (saved > best.seconds + kNoSeconds && editor.valid() &&
        layout.device().peak() <= limit_bytes) {
      best = {saved, stage};
    }
    return move.tactic == Tactic::kKeep || saved > best.seconds;
  });
  layout.RollBack(checkpoint);
  return best;
}

void ProposeSavings(Editor& editor, ValueId value, int64_t limit_bytes,
                    std::vector<Candidate>& candidates) {
  const Step& step = editor.step();
  const auto bytes = static_cast<double>(step.values[value].bytes + 1);
  for (const Absence& absence : Absences(editor.layout().absences(value))) {
    const Tactic now = editor.TacticAt(value, absence.gap.begin);
    for (const Tactic tactic : kTactics) {
      const Move move{value, absence.gap.begin, tactic};
      if (tactic == Tactic::kReplay && now != Tactic::kSwap) continue;
      if (tactic == now || !editor.Allows(value, tactic)) continue;
      if (now != Tactic::kRecompute &&
          LeastPrice(step, move) >= LeastPrice(step, {value, move.slot, now})) {
        continue;
      }
      const double saved = TrySaving(editor, move, limit_bytes).seconds;
      // Ties go to later values, which are away for less long.
      if (saved > 0) candidates.push_back({saved / bytes * (1 + 1e-9 * move.slot), 0, move});
    }
  }
}

}  // namespace

bool Fit(Editor& editor, std::span<const ValueId> scope, int64_t limit_bytes, int64_t deadline) {
  Fitter fitter(editor, limit_bytes);
  while (fitter.over_bytes() > 0) {
    if (editor.work() >= deadline) return false;
    if (!fitter.Round(scope, deadline) && !fitter.Tighten()) return false;
  }
  return true;
}

void Cheapen(Editor& editor, std::span<const ValueId> scope, int64_t limit_bytes,
             int64_t deadline) {
  std::vector<Candidate> candidates;
  do {
    editor.Rebook();
    candidates.clear();
    for (const ValueId value : scope) {
      if (editor.work() < deadline) ProposeSavings(editor, value, limit_bytes, candidates);
    }
    std::sort(candidates.rbegin(), candidates.rend());
    for (const Candidate& candidate : candidates) {
      const Saving saving = TrySaving(editor, candidate.move, limit_bytes);
      if (saving.stages > 0) editor.Commit(candidate.move, saving.stages);
    }
  } while (!candidates.empty() && editor.work() < deadline);
}

}  // namespace lowtide::core
