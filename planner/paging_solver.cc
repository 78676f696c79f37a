// PagingProblem: chooses gaps, and times their copies.

#include <algorithm>
#include <array>
#include <deque>
#include <queue>
#include <ranges>
#include <utility>

#include "base/units.h"
#include "planner/paging.h"
#include "planner/skyline.h"

namespace lowtide::core {
namespace {

// A GPU's copy of less than this costs more to start than to make.
constexpr int64_t kSmallBytes = kMiB;
// Copies in are booked as if they took this much longer, and were needed this much sooner.
constexpr double kInSlack = 1.2;
constexpr double kLeadSeconds = 1e-3;
// A copy out is surely done once it would be on a link this many times slower.
constexpr double kOutSlack = 2;

}  // namespace

class PagingProblem::Solver {
 public:
  Solver(const PagingProblem& problem, const PagingOptions& options)
      : step_(problem.step_),
        problem_(problem),
        gaps_(problem.gaps_),
        options_(options),
        count_(static_cast<int32_t>(problem.moments_.size())),
        absences_(gaps_.size()) {
    // An op that leaves little room beside itself gets as much of the reserve as it can have.
    for (int32_t moment = 0; moment < count_; ++moment) {
      const int64_t floor = problem.floors_[moment];
      const int64_t limit = std::max(options.budget_bytes - options.margin_bytes, floor);
      const int64_t reserve = std::min(options.reserve_bytes, (limit - floor) / 2);
      reserves_.push_back(reserve);
      excess_.push_back(problem.moments_[moment].bytes - (limit - reserve));
    }
  }

  std::vector<Action> Run() {
    // The first lap only shows which buffers are away as a step begins.
    Choose();
    for (size_t gap = 0; gap < gaps_.size(); ++gap) {
      absences_[gap].chosen &= gaps_[gap].end > count_;
    }
    Choose();
    std::vector<int64_t> room = Prune();
    for (size_t gap = 0; gap < gaps_.size(); ++gap) {
      absences_[gap].begin = gaps_[gap].begin;
      absences_[gap].end = gaps_[gap].end;
    }
    if (step_.asynchronous) {
      TimeCopiesIn(room);
      TimeCopiesOut(room);
    }
    return Actions();
  }

 private:
  struct Absence {
    bool chosen = false;
    int32_t begin = 0;  // Where it is dropped, and where its copy back starts.
    int32_t end = 0;
  };

  // Calls `visit` on the one or two ranges of this step that a gap covers.
  template <typename Visit>
  void Cover(const Gap& gap, const Visit& visit) const {
    if (gap.begin < count_) visit(Range{gap.begin, std::min(gap.end, count_)});
    if (gap.end > count_) visit(Range{0, gap.end - count_});
  }

  int32_t Wrap(int32_t moment) const { return moment < count_ ? moment : moment - count_; }
  double Time(int32_t moment) const {
    return problem_.moments_[Wrap(moment)].start_seconds +
           (moment < count_ ? 0 : problem_.seconds_);
  }

  // Gaps of one kind cost the same for each byte.
  static constexpr int kKinds = 8;
  int KindOf(const Gap& gap) const {
    const bool small = step_.asynchronous && gap.bytes < kSmallBytes;
    return (small ? 4 : 0) + (gap.changed ? 2 : 0) + (gap.returns ? 1 : 0);
  }
  double PriceOf(int kind) const {
    constexpr double kLeastPrice = 0.01;
    constexpr double kSmallTimes = 100;
    const double price = (kind & 1) + ((kind & 2) != 0 ? options_.out_price : 0) + kLeastPrice;
    return (kind & 4) != 0 ? kSmallTimes * price : price;
  }

  void Choose() {
    // Each of a gap's ranges, with where the gap ends as seen from there.
    struct Opening {
      int32_t until;
      int32_t gap;
      auto operator<=>(const Opening&) const = default;
    };
    std::vector<std::vector<Opening>> openings(count_);
    std::vector<int64_t> change(count_ + 1);
    for (int32_t index = 0; index < std::ssize(gaps_); ++index) {
      const Gap& gap = gaps_[index];
      Cover(gap, [&](Range range) {
        if (absences_[index].chosen) {
          change[range.begin] += gap.bytes;
          change[range.end] -= gap.bytes;
        } else {
          const int32_t until = range.begin == gap.begin ? gap.end : range.end;
          openings[range.begin].push_back({gap.unused ? 2 * count_ : until, index});
        }
      });
    }
    std::array<std::priority_queue<Opening>, kKinds> open;
    int64_t away_bytes = 0;
    for (int32_t moment = 0; moment < count_; ++moment) {
      away_bytes += change[moment];
      for (const Opening opening : openings[moment]) open[KindOf(gaps_[opening.gap])].push(opening);
      while (excess_[moment] > away_bytes) {
        std::pair<double, int> best = {0, -1};
        for (int kind = 0; kind < kKinds; ++kind) {
          while (!open[kind].empty() && !IsOpen(open[kind].top().gap, moment)) open[kind].pop();
          if (open[kind].empty()) continue;
          best = std::max(best, {(open[kind].top().until - moment) / PriceOf(kind), kind});
        }
        if (best.second < 0) break;
        const int32_t index = open[best.second].top().gap;
        absences_[index].chosen = true;
        order_.push_back(index);
        Cover(gaps_[index], [&](Range range) {
          if (range.end <= moment) return;
          (range.begin <= moment ? away_bytes : change[range.begin]) += gaps_[index].bytes;
          change[range.end] -= gaps_[index].bytes;
        });
      }
    }
  }

  bool IsOpen(int32_t index, int32_t moment) const {
    const Gap& gap = gaps_[index];
    return !absences_[index].chosen &&
           ((gap.begin <= moment && moment < gap.end) || moment + count_ < gap.end);
  }

  // Takes back, the latest first, what other choices have made needless. Returns the room that is
  // left at each moment if copies take no time.
  std::vector<int64_t> Prune() {
    Skyline excess(excess_);
    for (size_t index = 0; index < gaps_.size(); ++index) {
      const Gap& gap = gaps_[index];
      if (absences_[index].chosen) Cover(gap, [&](Range range) { excess.Add(range, -gap.bytes); });
    }
    for (const int32_t index : std::views::reverse(order_)) {
      const Gap& gap = gaps_[index];
      bool needed = !absences_[index].chosen;
      Cover(gap, [&](Range range) { needed = needed || excess.Most(range) + gap.bytes > 0; });
      if (needed) continue;
      absences_[index].chosen = false;
      Cover(gap, [&](Range range) { excess.Add(range, gap.bytes); });
    }
    std::vector<int64_t> room = excess.Levels();
    for (int32_t moment = 0; moment < count_; ++moment)
      room[moment] = reserves_[moment] - room[moment];
    return room;
  }

  std::vector<int32_t> Chosen(auto keep, auto key) const {
    std::vector<int32_t> chosen;
    for (int32_t index = 0; index < std::ssize(gaps_); ++index) {
      if (absences_[index].chosen && !gaps_[index].unused && keep(index)) chosen.push_back(index);
    }
    std::ranges::stable_sort(chosen, {}, key);
    return chosen;
  }

  // Each starts in time for the link to have done all that are due before it, if there is room.
  void TimeCopiesIn(std::vector<int64_t>& room) {
    const std::vector<int32_t> due = Chosen([&](int32_t index) { return gaps_[index].returns; },
                                            [&](int32_t index) { return Wrap(gaps_[index].end); });
    std::vector<double> ahead(due.size());  // Of its use.
    double link = 2 * problem_.seconds_;
    for (int lap = 0; lap < 2; ++lap, link += problem_.seconds_) {
      for (size_t i = due.size(); i-- > 0;) {
        const Gap& gap = gaps_[due[i]];
        const double use = Time(Wrap(gap.end));
        link = std::min(link, use - kLeadSeconds) - kInSlack * step_.values[gap.value].in_seconds;
        ahead[i] = use - link;
      }
    }
    for (size_t i = 0; i < due.size(); ++i) {
      const Gap& gap = gaps_[due[i]];
      Absence& absence = absences_[due[i]];
      const double start = Time(gap.end) - ahead[i];
      while (absence.end > gap.begin && Time(absence.end) > start) {
        const int32_t moment = Wrap(absence.end - 1);
        const auto kept = static_cast<int64_t>(options_.out_share * reserves_[moment]);
        if (room[moment] - kept < gap.bytes) break;
        room[moment] -= gap.bytes;
        --absence.end;
      }
      absence.chosen = absence.end > gap.begin;
    }
  }

  // Whether the host lacks the buffer's bytes as the gap begins.
  bool NeedsCopy(int32_t index) const {
    for (int32_t gap = index; !gaps_[gap].changed; gap = gaps_[gap].before) {
      if (gaps_[gap].before < 0) return true;
      if (absences_[gaps_[gap].before].chosen) return false;
    }
    return true;
  }

  // Each keeps its block until it is surely done. The link works in order, so when room is short,
  // the oldest gives way.
  void TimeCopiesOut(std::vector<int64_t>& room) {
    const std::vector<int32_t> leaving = Chosen([&](int32_t index) { return NeedsCopy(index); },
                                                [&](int32_t index) { return gaps_[index].begin; });
    std::deque<std::pair<int32_t, double>> pending;  // With when each is done.
    std::vector<std::vector<int32_t>> last_chance(2 * static_cast<size_t>(count_));
    std::vector<uint8_t> lingers(gaps_.size());
    int64_t bytes = 0;
    double link = 0;
    auto next = leaving.begin();
    const auto drop = [&](int32_t index, int32_t moment) {
      if (std::exchange(lingers[index], 0) == 0) return;
      absences_[index].begin = moment;
      bytes -= gaps_[index].bytes;
    };
    for (int32_t moment = 0; next != leaving.end() || !pending.empty(); ++moment) {
      for (; next != leaving.end() && gaps_[*next].begin == moment; ++next) {
        const Gap& gap = gaps_[*next];
        link = std::max(link, Time(moment)) + kOutSlack * step_.values[gap.value].out_seconds;
        pending.emplace_back(*next, link);
        lingers[*next] = 1;
        bytes += gap.bytes;
        last_chance[absences_[*next].end].push_back(*next);
      }
      for (const int32_t index : last_chance[moment]) drop(index, moment);
      int64_t& free_bytes = room[Wrap(moment)];
      for (; !pending.empty(); pending.pop_front()) {
        const auto [oldest, done] = pending.front();
        if (lingers[oldest] != 0 && bytes <= free_bytes && done > Time(moment)) break;
        drop(oldest, moment);
      }
      free_bytes -= bytes;
    }
  }

  std::vector<Action> Actions() const {
    struct Entry {
      int32_t moment;
      Verb verb;  // The verbs are declared in the order that they must come in.
      int32_t turn;
      ValueId value;
      auto operator<=>(const Entry&) const = default;
    };
    std::vector<Entry> entries;
    for (size_t index = 0; index < gaps_.size(); ++index) {
      const Gap& gap = gaps_[index];
      const Absence& absence = absences_[index];
      if (!absence.chosen || absence.begin >= absence.end) continue;
      const auto add = [&](int32_t moment, Verb verb, int32_t turn) {
        entries.push_back({Wrap(moment), verb, turn, moment < count_ ? gap.value : gap.next_value});
      };
      add(gap.begin, Verb::kOffload, absence.begin);
      add(absence.begin, Verb::kDrop, gap.begin - absence.begin);
      if (gap.returns) add(absence.end, Verb::kPrefetch, gap.end - absence.end);
    }
    std::ranges::sort(entries);

    const std::vector<Action>& reruns = problem_.reruns_;
    std::vector<Action> actions;
    actions.reserve(reruns.size() + entries.size());
    size_t taken = 0;
    for (const Entry& entry : entries) {
      const Demands::Moment& moment = problem_.moments_[entry.moment];
      for (; taken < moment.action; ++taken) actions.push_back(reruns[taken]);
      actions.push_back({moment.op, entry.verb, entry.value});
    }
    actions.insert(actions.end(), reruns.begin() + static_cast<int64_t>(taken), reruns.end());
    return actions;
  }

  const Step& step_;
  const PagingProblem& problem_;
  const std::vector<Gap>& gaps_;
  PagingOptions options_;
  int32_t count_;
  std::vector<int64_t> reserves_;
  std::vector<int64_t> excess_;  // Over the budget less the reserve, with nothing away.
  std::vector<Absence> absences_;
  std::vector<int32_t> order_;  // In which gaps were chosen.
};

std::vector<Action> PagingProblem::Solve(const PagingOptions& options) const {
  return Solver(*this, options).Run();
}

}  // namespace lowtide::core
