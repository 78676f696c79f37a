#include "planner/search.h"

#include <algorithm>
#include <limits>
#include <random>
#include <utility>

#include "planner/cut.h"
#include "planner/greedy.h"
#include "planner/schedule.h"

namespace lowtide::core {
namespace {

// The work that a search gets at an effort of 1; a unit is about 0.2 microseconds.
constexpr int64_t kBaseWork = 100'000;
constexpr int64_t kWorkPerOp = 200;
// A search stops once it is within this share of the step from the lower bound.
constexpr double kNegligibleGap = 0.001;

int64_t Allowance(const Step& step, double effort) {
  return static_cast<int64_t>(effort *
                              static_cast<double>(kBaseWork + kWorkPerOp * std::ssize(step.ops)));
}

// Where the bound leaves much to gain, a short step gets more work: up to that of a long one.
double Persistence(const Step& step, double gap_seconds) {
  constexpr double kLongStepOps = 5000;
  constexpr double kMostTimes = 12;
  constexpr double kNotableGap = 0.005;
  const auto work = [](double ops) { return kBaseWork + kWorkPerOp * ops; };
  const auto ops = static_cast<double>(step.ops.size());
  const double most = work(std::min(kMostTimes * ops, std::max(ops, kLongStepOps))) / work(ops);
  return gap_seconds > 0 ? std::clamp(gap_seconds / step.seconds / kNotableGap, 1.0, most) : 1;
}

class Search {
 public:
  Search(const Step& step, Means means, int64_t limit_bytes)
      : step_(step), means_(means), limit_bytes_(limit_bytes), editor_(step, means) {
    best_.cost = {.peak_bytes = step.peak_bytes,
                  .peak_op = OpAt(step.peak_slot),
                  .step_seconds = step.seconds};
  }

  Outcome& best() { return best_; }
  bool fits() const { return best_.cost.peak_bytes <= limit_bytes_; }
  int64_t work() const { return editor_.work(); }

  void Adopt(const Outcome& outcome) {
    if (IsBetter(outcome.cost, best_.cost, limit_bytes_)) best_ = outcome;
  }

  // Makes `choices` fit. Returns whether that worked.
  bool FitFrom(const Choices& choices, int64_t allowance) {
    editor_.Load(choices);
    const bool fitted = Fit(editor_, editor_.evictable(), limit_bytes_, work() + allowance);
    Offer();
    return fitted;
  }

  void StartFrom(const Choices& choices, int64_t allowance) {
    if (!FitFrom(choices, allowance)) return;
    Cheapen(editor_, editor_.evictable(), limit_bytes_, work() + allowance);
    Offer();
  }

  // Swaps every value through its longest gaps, which is the quickest way to the floor.
  void StartFromSwaps(int64_t allowance) {
    constexpr size_t kMostGaps = 8;
    editor_.Load({});
    Layout& layout = editor_.layout();
    for (const ValueId value : editor_.evictable()) {
      if (!editor_.Allows(value, Tactic::kSwap)) continue;
      auto gaps = layout.Gaps(value);
      std::ranges::stable_sort(gaps, {}, [](Range gap) { return gap.begin - gap.end; });
      gaps.resize(std::min(gaps.size(), kMostGaps));
      for (const Range gap : gaps) editor_.Put(value, gap.begin, Eviction{.method = Method::kSwap});
    }
    layout.Settle();
    if (editor_.valid()) StartFrom(layout.choices(), allowance);
  }

  // Tries the most promising cut, and further ones while `more` says so.
  void StartFromCuts(int64_t allowance, absl::FunctionRef<bool()> more) {
    if (!means_.recompute) return;
    PeakProblem problem(step_, means_, PeakProblem::Purpose::kStart);
    for (const int segments : RankSplits(problem)) {
      const int64_t before = problem.work();
      problem.Split(segments);
      const PeakProblem::Bracket bracket = problem.Enclose(limit_bytes_);
      editor_.Charge(problem.work() - before);
      StartFrom(problem.ToChoices(problem.Blend(bracket, limit_bytes_)), allowance);
      if (!more()) break;
    }
  }

  // Disturbs the layout, repairs it, and stays there unless the simulator finds it clearly worse.
  void Improve(int64_t deadline) {
    if (editor_.evictable().empty()) return;
    Layout& layout = editor_.layout();
    editor_.Load(best_.choices);
    Cost current = best_.cost;
    const int64_t start = work();
    while (work() < deadline) {
      const int64_t before = work();
      const double estimate = layout.seconds();
      const std::vector<ValueId> scope = Disturb();
      const bool fitted = editor_.valid() && Fit(editor_, scope, limit_bytes_, deadline);
      if (fitted) Cheapen(editor_, scope, limit_bytes_, deadline);
      // Estimates miss stalls and host time, so where simulating is cheap it always has the say.
      const bool promising =
          fitted ? layout.seconds() < estimate - 1e-9 : layout.device().peak() < current.peak_bytes;
      if (editor_.valid() && (promising || SimulationWork() < work() - before)) {
        const Cost cost = Offer();
        Cost tolerated = current;
        const double left =
            static_cast<double>(deadline - work()) / static_cast<double>(deadline - start);
        tolerated.step_seconds = best_.cost.step_seconds + left * Tolerance();
        if (!IsBetter(current, cost, limit_bytes_) || IsBetter(cost, tolerated, limit_bytes_)) {
          current = cost;
          layout.ForgetHistory();
        }
      }
      layout.RollBack(0);
    }
  }

 private:
  int64_t SimulationWork() const { return std::ssize(step_.ops) / 2; }

  // About what one eviction costs.
  double Tolerance() const {
    return (best_.cost.step_seconds - step_.seconds) /
           static_cast<double>(best_.choices.size() + 1);
  }

  Cost Offer() {
    editor_.Charge(SimulationWork());
    std::vector<Action> actions = Schedule(editor_.layout(), limit_bytes_);
    const absl::StatusOr<Cost> cost = Simulate(step_, actions);
    if (!cost.ok() || cost->host_bytes > means_.host_limit_bytes) {
      return {.peak_bytes = std::numeric_limits<int64_t>::max(), .peak_op = OpId()};
    }
    if (IsBetter(*cost, best_.cost, limit_bytes_)) {
      best_ = {editor_.layout().choices(), std::move(actions), *cost};
    }
    return *cost;
  }

  // Numbers of segments, best first, by the true time and memory of their cuts at one price.
  std::vector<int> RankSplits(PeakProblem& problem) {
    constexpr int kLeastOpsPerSegment = 8;
    const double price = problem.Enclose(limit_bytes_).under.price;
    std::vector<std::pair<double, int>> ranked;
    for (int segments = 1; segments == 1 || segments * kLeastOpsPerSegment <= step_.peak_slot / 2;
         segments *= 2) {
      problem.Split(segments);
      editor_.Load(problem.ToChoices(problem.Solve(price)));
      const Layout& layout = editor_.layout();
      ranked.emplace_back(layout.seconds() + price * static_cast<double>(layout.device().peak()),
                          segments);
      const size_t size = ranked.size();
      if (size > 2 && ranked[size - 1] > ranked[size - 2] && ranked[size - 2] > ranked[size - 3])
        break;
    }
    editor_.Charge(problem.work());
    std::ranges::sort(ranked);
    std::vector<int> order;
    order.reserve(ranked.size());
    for (const auto& [cost, segments] : ranked) order.push_back(segments);
    return order;
  }

  // The standard distributions differ between libraries.
  int Below(size_t count) { return static_cast<int>(random_() % count); }

  // The place of a random evictable value. Half the time it is the dearest of several, since
  // there is most to gain around those.
  int PickCentre() {
    constexpr int kRivals = 16;
    const std::span<const ValueId> all = editor_.evictable();
    std::pair<double, int> dearest = {0, Below(all.size())};
    for (int rivals = Below(2) * kRivals; rivals > 0; --rivals) {
      const int place = Below(all.size());
      const StepValue& value = step_.values[all[place]];
      double seconds = 0;
      for (const Absence& absence : editor_.layout().absences(all[place])) {
        if (absence.method == Method::kRecompute) {
          seconds += step_.ops[value.producer].rerun_seconds;
        } else if (!absence.hidden) {
          seconds += value.out_seconds + value.in_seconds;
        }
      }
      if (seconds > dearest.first) dearest = {seconds, place};
    }
    return dearest.second;
  }

  // Makes a few random moves near one another. Returns the values that may make up for them.
  std::vector<ValueId> Disturb() {
    constexpr int kNear = 16;
    constexpr int kFar = 24;
    const std::span<const ValueId> all = editor_.evictable();
    const int size = static_cast<int>(all.size());
    const int first = std::clamp(PickCentre() - kNear / 2, 0, std::max(size - kNear, 0));
    const std::span<const ValueId> near = all.subspan(first, std::min(kNear, size));
    std::vector<ValueId> scope(near.begin(), near.end());
    for (int i = 0; i < kFar; ++i) scope.push_back(all[Below(size)]);
    std::ranges::sort(scope);
    scope.erase(std::unique(scope.begin(), scope.end()), scope.end());

    editor_.Rebook();
    for (int moves = 1 + Below(4), tries = 0; moves > 0 && tries < kNear; ++tries) {
      editor_.Charge(1);
      const ValueId value = near[Below(near.size())];
      if (!MoveAtRandom(value)) continue;
      --moves;
      // Or else the repair would often just take the move back.
      if (Below(2) == 0) std::erase(scope, value);
    }
    return scope;
  }

  bool MoveAtRandom(ValueId value) {
    Layout& layout = editor_.layout();
    std::vector<Range> gaps;
    std::ranges::copy(layout.Gaps(value), std::back_inserter(gaps));
    if (gaps.empty()) return false;
    const Range gap = gaps[Below(gaps.size())];
    const auto tactic = kTactics[Below(kTactics.size())];
    if (!editor_.Allows(value, tactic)) return false;
    if (tactic != editor_.TacticAt(value, gap.begin)) {
      editor_.Commit({value, gap.begin, tactic}, 1 + Below(3));
      return true;
    }
    if (tactic != Tactic::kRecompute) return false;
    const int lead = Below(2) == 0 ? 0 : Below(std::min((gap.end - gap.begin) / 2, 12) + 1);
    editor_.Put(value, gap.begin, Eviction{.alone = Below(2) == 0, .lead = lead});
    layout.Settle();
    return true;
  }

  const Step& step_;
  Means means_;
  int64_t limit_bytes_;
  Editor editor_;
  Outcome best_;
  std::mt19937 random_{1};  // Seeded, so that plans repeat.
};

}  // namespace

bool IsBetter(const Cost& a, const Cost& b, int64_t limit_bytes) {
  return std::pair(std::max(a.peak_bytes, limit_bytes), a.step_seconds) <
         std::pair(std::max(b.peak_bytes, limit_bytes), b.step_seconds);
}

Outcome SearchByMsps(const Step& step, Means means, int64_t limit_bytes) {
  Search search(step, means, limit_bytes);
  search.FitFrom({}, Allowance(step, 1));
  return std::move(search.best());
}

Outcome SearchFastest(const Step& step, Means means, int64_t limit_bytes, double effort,
                      std::span<const Outcome> seeds) {
  Search search(step, means, limit_bytes);

  // A start that is cut short is wasted, so a low effort makes for fewer starts, not shorter ones.
  const int64_t allowance = Allowance(step, std::max(effort, 1.0) / 2);
  for (const Outcome& seed : seeds) search.Adopt(seed);
  const double bound_seconds = LowerBoundSeconds(step, limit_bytes, means);
  const auto gap_seconds = [&] {
    return search.fits() ? search.best().cost.step_seconds - bound_seconds : step.seconds;
  };
  const auto deadline = [&] { return Allowance(step, effort * Persistence(step, gap_seconds())); };
  const auto worthwhile = [&] {
    return gap_seconds() > kNegligibleGap * step.seconds / std::max(effort, 1.0);
  };
  const auto early = [&] { return worthwhile() && search.work() < deadline() / 2; };

  for (const Outcome& seed : seeds) {
    if (seed.cost.peak_bytes > limit_bytes) search.StartFrom(seed.choices, allowance);
  }
  search.StartFromCuts(allowance, early);
  if (!search.fits() || early()) search.StartFrom({}, allowance);
  if (!search.fits()) search.StartFromSwaps(allowance);
  if (!seeds.empty() && worthwhile()) search.StartFrom(Choices(search.best().choices), allowance);
  if (worthwhile()) search.Improve(deadline());
  return std::move(search.best());
}

Outcome SearchLowest(const Step& step, Means means, double effort) {
  constexpr int kMostTries = 7;
  const int64_t allowance = Allowance(step, std::max(effort, 1.0) / 2);
  int64_t missed_bytes = FloorBytes(step, means);
  Outcome lowest = std::move(Search(step, means, 0).best());
  for (int tries = 0; tries < kMostTries && lowest.cost.peak_bytes > missed_bytes; ++tries) {
    // With swaps the floor itself is usually in reach.
    const bool to_floor = tries == 0 && means.host_limit_bytes > 0;
    const int64_t limit_bytes =
        to_floor ? missed_bytes : missed_bytes + (lowest.cost.peak_bytes - missed_bytes) / 3;
    Search search(step, means, limit_bytes);
    if (to_floor) search.StartFromSwaps(allowance);
    if (tries > 0) search.FitFrom(lowest.choices, allowance);
    if (!search.fits()) search.StartFromCuts(allowance, [] { return false; });
    if (!search.fits() && tries == 0) search.FitFrom({}, allowance);
    if (!search.fits()) search.Improve(search.work() + kBaseWork / 10);
    if (!search.fits()) missed_bytes = limit_bytes;
    if (IsBetter(search.best().cost, lowest.cost, 0)) lowest = std::move(search.best());
  }
  return lowest;
}

int64_t FloorBytes(const Step& step, Means means) {
  int64_t floor = 0;
  for (const int64_t bytes : FloorAtEachOp(step, means)) floor = std::max(floor, bytes);
  return floor;
}

IdVector<OpId, int64_t> FloorAtEachOp(const Step& step, Means means) {
  std::vector<int64_t> change(step.slots() + 2);
  for (const StepValue& value : step.values) {
    if (!(means.recompute && value.recomputable) &&
        !(value.swappable && value.bytes <= means.host_limit_bytes)) {
      continue;
    }
    change[value.busy.front().begin] += value.bytes;
    change[ActionSlot(value.freed)] -= value.bytes;
    for (const Range busy : value.busy) {
      change[busy.begin] -= value.bytes;
      change[busy.end] += value.bytes;
    }
  }
  IdVector<OpId, int64_t> floors;
  int64_t away = 0;
  for (OpId op(0); op < step.ops.end_id(); ++op.index) {
    away += change[ActionSlot(op)] + change[OpSlot(op)];
    const int64_t most = means.recompute ? away : std::min(away, means.host_limit_bytes);
    floors.push_back(step.ops[op].peak_bytes - most);
  }
  return floors;
}

}  // namespace lowtide::core
