#include "planner/planner.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/units.h"
#include "graph/check.h"
#include "planner/cut.h"
#include "planner/cycle.h"
#include "planner/search.h"
#include "planner/step.h"
#include "planner/validator.h"

namespace lowtide::core {
namespace {

constexpr double kMostEffort = 1000;
constexpr int kMostCurvePoints = 1000;
// Shares of the effort. The best strategy runs the other two first, so it can never lose to them.
constexpr double kRecomputeEffort = 0.5;
constexpr double kSwapEffort = 0.15;
constexpr double kCurveEffort = 0.25;
// Where evicting saved values is enough, paging is tried if that adds this much time, and taken if
// it takes this share of that time.
constexpr double kSlowWithoutPaging = 1.1;
constexpr double kWorthPaging = 0.95;
// Likewise for the paging of buffers whose addresses someone may have kept.
constexpr double kSlowWithoutExposed = 1.5;

absl::Status CheckInputs(const Profile& profile, const PlanOptions& options) {
  if (profile.mode == ProfileMode::kTime) {
    return absl::InvalidArgumentError(
        "This profile has times only, and a plan needs memory too. Profile again in memory mode, "
        "or in swap mode if the model does not fit.");
  }
  if (profile.graph.ops.empty()) {
    return absl::InvalidArgumentError(
        "This profile has no ops. Profile a step that runs the model on the device.");
  }
  if (const absl::Status status = CheckProfile(profile); !status.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("This profile is damaged: ", status.message(), ". Profile again."));
  }
  if (!(options.effort > 0 && options.effort <= kMostEffort)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "The effort is ", options.effort, ". It must be above 0 and at most ", kMostEffort, "."));
  }
  if (options.host_limit_bytes.value_or(0) < 0) {
    return absl::InvalidArgumentError("The host limit is negative. Use 0 to turn swapping off.");
  }
  return absl::OkStatus();
}

class Planner {
 public:
  Planner(const Profile& profile, const PlanOptions& options)
      : measured_(Digest(profile)),
        step_(Digest(profile, HostTimes::kDoubted)),
        strategy_(options.strategy),
        effort_(options.effort),
        host_limit_bytes_(options.host_limit_bytes.value_or(profile.device.host_limit_bytes)),
        host_capacity_bytes_(options.host_limit_bytes.value_or(
            profile.device.host_capacity_bytes.value_or(host_limit_bytes_))) {}

  const Step& step() const { return measured_; }
  Cost Predict(const Outcome& outcome) const {
    return Simulate(measured_, outcome.actions).value_or(outcome.cost);
  }
  int64_t host_limit_bytes() const { return host_limit_bytes_; }

  // The fastest outcome inside the budget, or else the lowest.
  Outcome Solve(int64_t budget_bytes, bool polish_lowest) const {
    if (budget_bytes >= step_.peak_bytes || !MayPage()) return Evict(budget_bytes, polish_lowest);
    const auto fits = [&](const std::optional<Outcome>& outcome) {
      return outcome && outcome->cost.peak_bytes <= budget_bytes;
    };
    const auto slow = [&](const Outcome& outcome, double times) {
      return outcome.cost.step_seconds > times * step_.seconds;
    };
    const int64_t floor_bytes = FloorBytes(step_, MeansOf(strategy_));
    std::optional<Outcome> best;
    if (floor_bytes <= budget_bytes) best = Evict(budget_bytes, /*polish_lowest=*/false);
    const bool needless = fits(best);
    if (needless && !slow(*best, kSlowWithoutPaging)) return *std::move(best);

    for (const Paging least : {Paging::kFreely, Paging::kIfNeeded}) {
      std::optional<Outcome> paged = Page(budget_bytes, least, effort_);
      if (paged) {
        Cost handicapped = paged->cost;
        handicapped.step_seconds /= kWorthPaging;
        if (!best || IsBetter(handicapped, best->cost, budget_bytes)) best = std::move(paged);
      }
      if (needless || (fits(best) && !slow(*best, kSlowWithoutExposed))) return *std::move(best);
    }
    if (fits(best) || (best && best->cost.peak_bytes < floor_bytes)) return *std::move(best);
    Outcome evicted = Evict(budget_bytes, polish_lowest);
    return best && best->cost.peak_bytes < evicted.cost.peak_bytes ? *std::move(best) : evicted;
  }

  // The same, with saved values alone.
  Outcome Evict(int64_t budget_bytes, bool polish_lowest) const {
    if (budget_bytes >= step_.peak_bytes)
      return SearchByMsps(step_, MeansOf(strategy_), budget_bytes);
    const int64_t limit_bytes = LimitBytes(strategy_, budget_bytes);
    std::vector<Outcome> found;
    if (limit_bytes <= budget_bytes) {
      found.push_back(Fastest(budget_bytes));
      if (found.back().cost.peak_bytes <= budget_bytes) return std::move(found.back());
    }
    // The lowest outcome does not depend on the budget. So a peak that is reported as reachable is
    // reached when it is asked for.
    Outcome lowest = Lowest();
    if (lowest.cost.peak_bytes > budget_bytes && !polish_lowest) return lowest;
    const int64_t reached_bytes = std::max(limit_bytes, lowest.cost.peak_bytes);
    found.push_back(std::move(lowest));
    return Loosen(SearchFastest(step_, MeansOf(strategy_), reached_bytes, effort_ / 2, found),
                  strategy_, budget_bytes);
  }

  Outcome Lowest() const {
    Outcome lowest = SearchLowest(step_, MeansOf(strategy_), effort_);
    if (Mixes() && lowest.cost.peak_bytes > FloorBytes(step_, MeansOf(strategy_))) {
      for (const Strategy other : {Strategy::kSwap, Strategy::kRecompute}) {
        if (FloorBytes(step_, MeansOf(other)) >= lowest.cost.peak_bytes) continue;
        Outcome outcome = SearchLowest(step_, MeansOf(other), effort_);
        if (IsBetter(outcome.cost, lowest.cost, 0)) lowest = std::move(outcome);
      }
    }
    return lowest;
  }

  // From the lowest peak up, each search seeded with the one before.
  std::vector<CurvePoint> Curve(int points) const {
    std::vector<CurvePoint> curve;
    Outcome outcome = Lowest();
    const int64_t lowest_bytes = outcome.cost.peak_bytes;
    points -= AddPagedPoints(lowest_bytes, points, curve);
    for (int i = 0; i + 1 < points && lowest_bytes < step_.peak_bytes; ++i) {
      const int64_t limit_bytes =
          lowest_bytes + (step_.peak_bytes - lowest_bytes) / (points - 1) * i;
      outcome = strategy_ == Strategy::kMsps && i > 0
                    ? SearchByMsps(step_, MeansOf(strategy_), limit_bytes)
                    : SearchFastest(step_, MeansOf(strategy_), limit_bytes, effort_ * kCurveEffort,
                                    {&outcome, 1});
      curve.push_back({outcome.cost.peak_bytes, Predict(outcome).step_seconds});
    }
    curve.push_back({step_.peak_bytes, measured_.seconds});
    std::ranges::sort(curve, {}, [](CurvePoint point) {
      return std::pair(point.peak_bytes, point.step_seconds);
    });
    // A plan for a smaller budget also serves a larger one.
    for (size_t i = 1; i < curve.size(); ++i) {
      curve[i].step_seconds = std::min(curve[i].step_seconds, curve[i - 1].step_seconds);
    }
    const auto repeats = std::ranges::unique(curve, {}, &CurvePoint::peak_bytes);
    curve.erase(repeats.begin(), repeats.end());
    return curve;
  }

 private:
  bool MayPage() const { return strategy_ != Strategy::kRecompute && host_capacity_bytes_ > 0; }

  // Activations get half of the host's memory that weights and their like leave, or if that is not
  // enough, all of it.
  std::optional<Outcome> Page(int64_t budget_bytes, Paging least, double effort) const {
    int64_t lasting_bytes = 0;
    bool any = false;
    for (const StepValue& value : step_.values) {
      any |= value.paging == least;
      if (value.becomes && value.paging >= least) lasting_bytes += value.bytes;
    }
    if (!any) return std::nullopt;
    std::optional<Outcome> outcome;
    int64_t tried_bytes = 0;
    for (int64_t host_bytes : {host_limit_bytes_ + lasting_bytes / 2, host_capacity_bytes_}) {
      host_bytes = std::min(host_bytes, host_capacity_bytes_);
      if (std::exchange(tried_bytes, host_bytes) == host_bytes) break;
      const Means means{.recompute = strategy_ != Strategy::kSwap, .host_limit_bytes = host_bytes};
      outcome = SearchCycle(step_, means, least, budget_bytes, effort);
      if (outcome) break;
    }
    return outcome;
  }

  // Below `lowest_bytes`, with a share of the points that is that of the range. Returns how many.
  int AddPagedPoints(int64_t lowest_bytes, int points, std::vector<CurvePoint>& curve) const {
    const auto page = [&](int64_t bytes) {
      std::optional<Outcome> all = Page(bytes, Paging::kIfNeeded, effort_ * kCurveEffort);
      return all ? all : Page(bytes, Paging::kFreely, effort_ * kCurveEffort);
    };
    const std::optional<Outcome> floor = MayPage() && points > 1 ? page(0) : std::nullopt;
    if (!floor || floor->cost.peak_bytes >= lowest_bytes) return 0;
    const int64_t range_bytes = lowest_bytes - floor->cost.peak_bytes;
    const int count = std::clamp(
        static_cast<int>(points * range_bytes / (step_.peak_bytes - floor->cost.peak_bytes)), 1,
        std::max(points - 2, 1));
    for (int i = 0; i < count; ++i) {
      if (const auto outcome = page(floor->cost.peak_bytes + range_bytes / count * i)) {
        curve.push_back({outcome->cost.peak_bytes, Predict(*outcome).step_seconds});
      }
    }
    return count;
  }

  bool Mixes() const {
    return (strategy_ == Strategy::kBest || strategy_ == Strategy::kMsps) && host_limit_bytes_ > 0;
  }

  Means MeansOf(Strategy strategy) const {
    return {.recompute = strategy != Strategy::kSwap,
            .host_limit_bytes = strategy == Strategy::kRecompute ? 0 : host_limit_bytes_};
  }

  int64_t LimitBytes(Strategy strategy, int64_t budget_bytes) const {
    return std::max(budget_bytes - MarginBytes(step_, budget_bytes),
                    FloorBytes(step_, MeansOf(strategy)));
  }

  // Near the floor, a few ops leave no room for the margin. The others should keep it all the same,
  // or the runtime's guard evicts against the plan at each of them.
  Outcome Loosen(Outcome tight, Strategy strategy, int64_t budget_bytes) const {
    const int64_t margin_bytes = MarginBytes(step_, budget_bytes);
    const int64_t spare_bytes = budget_bytes - tight.cost.peak_bytes;
    if (spare_bytes < 0 || spare_bytes >= margin_bytes) return tight;
    Step padded = step_;
    const IdVector<OpId, int64_t> floors = FloorAtEachOp(step_, MeansOf(strategy));
    for (OpId id(0); id < floors.end_id(); ++id.index) {
      const int64_t bytes = std::clamp<int64_t>(budget_bytes - floors[id], 0, margin_bytes);
      padded.ops[id].start_bytes += bytes;
      padded.ops[id].peak_bytes += bytes;
      padded.peak_bytes = std::max(padded.peak_bytes, padded.ops[id].peak_bytes);
    }
    Outcome seed = tight;
    seed.cost = Simulate(padded, seed.actions).value_or(seed.cost);
    Outcome loose = Search(padded, strategy, budget_bytes, {&seed, 1});
    if (loose.cost.peak_bytes > budget_bytes) return tight;
    loose.cost = Simulate(step_, loose.actions).value_or(loose.cost);
    return loose;
  }

  Outcome Search(const Step& step, Strategy strategy, int64_t limit_bytes,
                 std::span<const Outcome> seeds = {}) const {
    if (strategy == Strategy::kMsps) return SearchByMsps(step, MeansOf(strategy), limit_bytes);
    const double share = strategy == Strategy::kBest   ? 1
                         : strategy == Strategy::kSwap ? kSwapEffort
                                                       : kRecomputeEffort;
    return SearchFastest(step, MeansOf(strategy), limit_bytes, effort_ * share, seeds);
  }

  Outcome Fastest(int64_t budget_bytes) const {
    const auto search = [&](Strategy strategy, std::span<const Outcome> seeds) {
      return Loosen(Search(step_, strategy, LimitBytes(strategy, budget_bytes), seeds), strategy,
                    budget_bytes);
    };
    if (strategy_ != Strategy::kBest) return search(strategy_, {});
    std::vector<Outcome> seeds;
    for (const Strategy other : {Strategy::kMsps, Strategy::kRecompute, Strategy::kSwap}) {
      if (LimitBytes(other, budget_bytes) <= budget_bytes) seeds.push_back(search(other, {}));
    }
    Outcome best = search(strategy_, seeds);
    // One that fits the budget but could not keep the margin must not be faster either.
    for (Outcome& seed : seeds) {
      if (IsBetter(seed.cost, best.cost, budget_bytes)) best = std::move(seed);
    }
    return best;
  }

  Step measured_;  // For predictions.
  Step step_;      // For the search.
  Strategy strategy_;
  double effort_;
  int64_t host_limit_bytes_;
  int64_t host_capacity_bytes_;
};

// Shares the added time among the evicted values. A value that is recomputed only for other reruns
// to read passes its cost on to them.
IdVector<ValueId, double> ShareCosts(const Step& step, const Outcome& outcome) {
  IdVector<ValueId, double> costs(step.values.size());
  const auto weight = [&](ValueId id) { return static_cast<double>(step.values[id].bytes + 1); };
  const std::vector<Action>& actions = outcome.actions;
  double swapped_bytes = 0;
  for (size_t i = 0; i < actions.size(); ++i) {
    if (actions[i].verb == Verb::kOffload) swapped_bytes += weight(actions[i].value);
    if (actions[i].verb != Verb::kRecompute) continue;
    const OpId producer = step.values[actions[i].value].producer;
    double seconds = step.ops[producer].rerun_price;
    for (const ValueId input : step.ops[producer].inputs) {
      if (!step.values[input].saved) seconds += std::exchange(costs[input], 0);
    }
    size_t end = i;
    double bytes = 0;
    for (; end < actions.size() && actions[end].verb == Verb::kRecompute &&
           step.values[actions[end].value].producer == producer;
         ++end) {
      bytes += weight(actions[end].value);
    }
    for (; i < end; ++i) costs[actions[i].value] += seconds * weight(actions[i].value) / bytes;
    --i;
  }
  for (const Action& action : actions) {
    if (action.verb != Verb::kOffload) continue;
    const StepValue& value = step.values[action.value];
    costs[action.value] += outcome.cost.stall_seconds * weight(action.value) / swapped_bytes;
    if (step.asynchronous)
      costs[action.value] += (value.out_seconds + value.in_seconds) * step.copy_interference;
  }
  return costs;
}

std::vector<PlannedValue> ListValues(const Step& step, const Outcome& outcome) {
  IdVector<ValueId, std::optional<Method>> methods(step.values.size());
  for (const Action& action : outcome.actions) {
    std::optional<Method>& method = methods[action.value];
    if (method.value_or(Method::kKeep) != Method::kKeep) continue;
    method = Method::kKeep;
    if (action.verb == Verb::kOffload || action.verb == Verb::kPrefetch) method = Method::kSwap;
    if (action.verb == Verb::kDrop || action.verb == Verb::kRecompute) {
      method = step.values[action.value].producer ? Method::kRecompute : Method::kSwap;
    }
  }
  const IdVector<ValueId, double> costs = ShareCosts(step, outcome);
  IdVector<ValueId, std::optional<PlannedValue::Reader>> readers(step.values.size());
  for (OpId op(step.ops.end_id().index - 1); op; --op.index) {
    for (int32_t input = 0; const ValueId id : step.ops[op].reads) readers[id] = {op, input++};
  }
  std::vector<PlannedValue> values;
  for (ValueId id(0); id < step.values.end_id(); ++id.index) {
    const std::optional<Method> method = methods[id];
    if (!method) continue;
    const StepValue& value = step.values[id];
    const ValueList& outputs = value.producer ? step.ops[value.producer].outputs : ValueList();
    values.push_back(
        {.id = id,
         .producer = value.producer,
         .output = static_cast<int32_t>(std::ranges::find(outputs, id) - outputs.begin()),
         .reader = value.producer ? std::nullopt : readers[id],
         .bytes = value.bytes,
         .method = *method,
         .cost_seconds = costs[id]});
  }
  return values;
}

}  // namespace

absl::StatusOr<Plan> MakePlan(const Profile& profile, const PlanOptions& options, Plan* lowest) {
  LOWTIDE_RETURN_IF_ERROR(CheckInputs(profile, options));
  if (options.budget_bytes < 0) {
    return absl::InvalidArgumentError("The budget is negative. Write a size such as 20GiB.");
  }
  const Planner planner(profile, options);
  const Step& step = planner.step();
  Outcome outcome = planner.Solve(options.budget_bytes, options.settle);
  outcome.cost = planner.Predict(outcome);

  Plan plan;
  plan.model = profile.model;
  plan.device_type = profile.device.type;
  plan.strategy = options.strategy;
  plan.budget_bytes = options.budget_bytes;
  plan.peak_bytes = outcome.cost.peak_bytes;
  plan.step_seconds = outcome.cost.step_seconds;
  plan.host_bytes = outcome.cost.host_bytes;
  plan.pages = outcome.pages;
  plan.passes.emplace();
  for (const Step::Pass& pass : step.passes) plan.passes->push_back(pass.begin);
  plan.lower_bound_seconds =
      outcome.pages ? step.seconds
                    : LowerBoundSeconds(step, std::max(options.budget_bytes, plan.peak_bytes),
                                        {.host_limit_bytes = planner.host_limit_bytes()});
  plan.unplanned_peak_bytes = step.peak_bytes;
  plan.unplanned_step_seconds = step.seconds;
  plan.start_bytes = step.ops.front().start_bytes;
  for (OpId op(0); op < step.ops.end_id(); ++op.index) {
    plan.ops.push_back(
        {profile.graph[op].signature, step.ops[op].peak_bytes - step.ops[op].start_bytes});
  }
  plan.values = ListValues(step, outcome);
  plan.actions = outcome.actions;

  if (const absl::Status status = Validate(profile, plan); !status.ok()) {
    return absl::InternalError(absl::StrCat(
        status.message(),
        " This is a bug in Lowtide: report it with the profile, and try another strategy."));
  }
  if (plan.peak_bytes > options.budget_bytes && !options.settle) {
    if (lowest != nullptr) *lowest = plan;
    return absl::ResourceExhaustedError(absl::StrCat(
        "The lowest reachable peak is ", FormatAtLeast(plan.peak_bytes), ". Raise the budget."));
  }
  return plan;
}

absl::StatusOr<std::vector<CurvePoint>> BudgetCurve(const Profile& profile,
                                                    const PlanOptions& options, int points) {
  LOWTIDE_RETURN_IF_ERROR(CheckInputs(profile, options));
  if (points < 1 || points > kMostCurvePoints) {
    return absl::InvalidArgumentError(
        absl::StrCat("A curve has from 1 to ", kMostCurvePoints, " points, not ", points, "."));
  }
  return Planner(profile, options).Curve(points);
}

}  // namespace lowtide::core
