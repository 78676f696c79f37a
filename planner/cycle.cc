#include "planner/cycle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "planner/cut.h"
#include "planner/paging.h"
#include "planner/schedule.h"

namespace lowtide::core {
namespace {

// For a byte that is not recomputed, as shares of its time on the link, both ways.
constexpr std::array kPrices = {0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.4, 0.6, 1.0, 2.0, 100.0};
// A search stops after trying plans of this many ops in all, at an effort of 1.
constexpr double kMostOps = 1.5e6;
constexpr int kLeastTries = 12;
// A change must gain this share of the step.
constexpr double kLeastGain = 0.001;

// Between two prices, some blocks of a pass take the leaner cut.
enum class Spread : uint8_t { kEven, kFirst, kLast };

// What a pass may recompute: its cuts at rising prices, each leaner than the last.
class Ladder {
 public:
  Ladder(const Step& step, Step::Pass pass, int segments, double link_seconds_per_byte)
      : pass_(pass),
        problem_(step, {}, PeakProblem::Purpose::kStart, pass.begin, OpSlot(pass.turn)) {
    if (segments > 1) problem_.Split(segments);
    rungs_.push_back(problem_.Solve(0));
    for (const double price : kPrices) {
      PeakProblem::Solution cut = problem_.Solve(price * link_seconds_per_byte);
      if (cut.bytes < rungs_.back().bytes) rungs_.push_back(std::move(cut));
    }
  }

  // `share` is of the bytes that the leanest cut saves.
  void Choose(double share, Spread spread, Choices& choices) const {
    constexpr int kStripes = 8;
    const auto most = static_cast<double>(rungs_.front().bytes);
    const double bytes = most - share * (most - static_cast<double>(rungs_.back().bytes));
    const auto lean = std::ranges::find_if(
        rungs_, [&](const auto& rung) { return static_cast<double>(rung.bytes) <= bytes; });
    if (lean == rungs_.begin()) return;
    const PeakProblem::Solution& over = *std::prev(lean);
    PeakProblem::Solution blend = lean == rungs_.end() ? over : *lean;
    const double lean_share = (static_cast<double>(over.bytes) - bytes) /
                              static_cast<double>(std::max<int64_t>(over.bytes - blend.bytes, 1));
    for (OpId op = pass_.begin; op < pass_.turn; ++op.index) {
      double place = static_cast<double>(op.index - pass_.begin.index) /
                     (pass_.turn.index - pass_.begin.index);
      if (spread == Spread::kEven) place = std::fmod(place * kStripes, 1);
      if ((spread == Spread::kLast ? 1 - place : place) > lean_share)
        blend.rerun[op] = over.rerun[op];
    }
    const Choices own = problem_.ToChoices(blend);
    choices.insert(choices.end(), own.begin(), own.end());
  }

 private:
  Step::Pass pass_;
  PeakProblem problem_;
  std::vector<PeakProblem::Solution> rungs_;
};

struct Reruns {
  std::vector<double> shares;  // For each pass.
  Spread spread = Spread::kEven;
  int segments = 1;

  bool operator==(const Reruns&) const = default;
};

struct Trial {
  Reruns reruns;
  PagingOptions paging;
};

class CycleSearch {
 public:
  CycleSearch(const Step& step, Means means, Paging least, int64_t budget_bytes, double effort)
      : step_(step),
        means_(means),
        least_(least),
        tries_(std::max(kLeastTries, static_cast<int>(std::min(
                                         effort * kMostOps / static_cast<double>(step.ops.size()),
                                         effort * (step.asynchronous ? 100 : kLeastTries))))) {
    for (const StepValue& value : step.values) {
      if (value.bytes <= largest_bytes_ || value.out_seconds <= 0) continue;
      largest_bytes_ = value.bytes;
      link_seconds_per_byte_ =
          (value.out_seconds + value.in_seconds) / static_cast<double>(value.bytes);
    }
    best_trial_.reruns.shares.resize(step.passes.size());
    // About a block each, so that no chain of reruns brings back much at once.
    best_trial_.reruns.segments = std::max(1, static_cast<int>(std::sqrt(PassOps())) / 2);
    best_trial_.paging = {.budget_bytes = budget_bytes,
                          .margin_bytes = MarginBytes(step, budget_bytes),
                          .reserve_bytes = step.asynchronous ? budget_bytes / 10 : 0};
  }

  std::optional<Outcome> Run() {
    const auto each_share = [](auto change) {
      return [change](Trial& trial) { std::ranges::for_each(trial.reruns.shares, change); };
    };
    const bool recomputes = means_.recompute && !step_.passes.empty();
    const Trial start = best_trial_;
    for (const double share : {0.0, 0.4, 0.6, 0.8, 1.0}) {
      Trial trial = start;
      std::ranges::fill(trial.reruns.shares, share);
      if (recomputes || share == 0) Try(trial);
    }
    // The lowest peak must not depend on the budget, so that it is reached when it is asked for.
    lowest_bytes_ = best_ ? best_->cost.peak_bytes : 0;
    for (const double stride : {0.1, 0.05, 0.025}) {
      if (!best_ || tries_ <= 0) break;
      for (const double by : {stride, -stride}) {
        const auto shift = [by](double& share) { share = std::clamp(share + by, 0.0, 1.0); };
        while (recomputes && Vary(each_share(shift))) {
        }
      }
      VaryCopies(1 + 8 * stride);
      if (!recomputes) continue;
      if (stride == 0.1) VaryCuts();
      for (size_t pass = 0; step_.passes.size() > 1 && pass < step_.passes.size(); ++pass) {
        const auto shift = [pass](double by) {
          return [=](Trial& trial) {
            trial.reruns.shares[pass] = std::clamp(trial.reruns.shares[pass] + by, 0.0, 1.0);
          };
        };
        if (!Vary(shift(stride))) Vary(shift(-stride));
      }
    }
    return std::move(best_);
  }

 private:
  double PassOps() const {
    return step_.passes.empty() ? 0 : step_.passes[0].turn.index - step_.passes[0].begin.index;
  }

  void VaryCopies(double times) {
    for (const double by : {times, 1 / times}) {
      Vary([by](Trial& trial) { trial.paging.out_price *= by * by; });
      if (!step_.asynchronous) continue;
      while (Vary([by](Trial& trial) {
        trial.paging.reserve_bytes = static_cast<int64_t>(by * trial.paging.reserve_bytes);
      })) {
      }
      Vary([by](Trial& trial) {
        trial.paging.out_share = std::min(by * trial.paging.out_share, 0.9);
      });
    }
  }

  void VaryCuts() {
    for (const Spread spread : {Spread::kFirst, Spread::kLast}) {
      Vary([spread](Trial& trial) { trial.reruns.spread = spread; });
    }
    if (!Vary([](Trial& trial) { trial.reruns.segments *= 2; })) {
      Vary([](Trial& trial) { trial.reruns.segments = 1; });
    }
  }

  // Keeps a change to the best trial if it is for the better.
  template <typename Change>
  bool Vary(const Change& change) {
    Trial trial = best_trial_;
    change(trial);
    return tries_ > 0 && Try(trial);
  }

  bool Try(const Trial& trial) {
    --tries_;
    std::shared_ptr<const PagingProblem> problem =
        best_problem_ && trial.reruns == best_trial_.reruns ? best_problem_ : Pose(trial.reruns);
    if (!problem) return false;
    std::vector<Action> actions = problem->Solve(trial.paging);
    const absl::StatusOr<Cost> cost = Simulate(step_, actions);
    if (!cost.ok() || cost->host_bytes > means_.host_limit_bytes) return false;
    if (best_) {
      Cost handicapped = *cost;
      handicapped.step_seconds *= 1 + kLeastGain;
      const int64_t limit_bytes = std::max(trial.paging.budget_bytes, lowest_bytes_);
      if (!IsBetter(handicapped, best_->cost, limit_bytes)) return false;
      if (lowest_bytes_ > trial.paging.budget_bytes && cost->peak_bytes != lowest_bytes_)
        return false;
    }
    best_ = Outcome{.choices = {}, .actions = std::move(actions), .cost = *cost, .pages = true};
    best_trial_ = trial;
    best_problem_ = std::move(problem);
    return true;
  }

  std::shared_ptr<const PagingProblem> Pose(const Reruns& reruns) {
    std::vector<Action> actions;
    if (std::ranges::any_of(reruns.shares, [](double share) { return share > 0; })) {
      std::vector<Ladder>& ladders = ladders_[reruns.segments];
      Choices choices;
      for (size_t pass = 0; pass < step_.passes.size(); ++pass) {
        if (ladders.size() == pass) {
          ladders.emplace_back(step_, step_.passes[pass], reruns.segments, link_seconds_per_byte_);
        }
        ladders[pass].Choose(reruns.shares[pass], reruns.spread, choices);
      }
      Editor editor(step_, {});
      editor.Load(choices);
      actions = Schedule(editor.layout(), step_.peak_bytes);
    }
    const absl::StatusOr<Demands> demands = TraceDemands(step_, actions);
    if (!demands.ok()) return nullptr;
    return std::make_shared<PagingProblem>(step_, std::move(actions), *demands, least_);
  }

  const Step& step_;
  Means means_;
  Paging least_;
  int tries_;
  int64_t largest_bytes_ = 0;
  double link_seconds_per_byte_ = 0;
  std::map<int, std::vector<Ladder>> ladders_;  // By their number of segments.

  std::optional<Outcome> best_;
  Trial best_trial_;
  std::shared_ptr<const PagingProblem> best_problem_;
  int64_t lowest_bytes_ = 0;
};

}  // namespace

std::optional<Outcome> SearchCycle(const Step& step, Means means, Paging least,
                                   int64_t budget_bytes, double effort) {
  return CycleSearch(step, means, least, budget_bytes, effort).Run();
}

}  // namespace lowtide::core
