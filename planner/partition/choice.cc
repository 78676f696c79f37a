#include "planner/partition/choice.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "planner/partition/candidates.h"
#include "planner/partition/rewrite.h"

namespace lowtide::core {
namespace {

// Added to the estimate of a region's peak. If the host has room, an estimate that is too low only
// makes one step spill, and the choice is then made again from what that step has measured.
constexpr double kCaution = 0.04;
constexpr double kCautionWithHost = 0.01;
// To leave PyTorch's own partitions takes a compile, and changes the results' rounding.
constexpr double kClearlyFaster = 0.99;
// The fastest choice often fills the host link. Just past that point the plan must rerun whole
// regions, which costs ten times what stopping short of it does.
constexpr double kLinkShare = 0.9;
constexpr int kGridPoints = 12;
constexpr double kEffort = 0.25;

struct Call {
  size_t use = 0;
  const Joint* joint = nullptr;
  OpId forward;
  OpId backward;
  Partition now;
  Partition own;  // PyTorch's.
  int64_t doubt_bytes = 0;

  Repartition To(const Partition& to) const {
    return {joint, forward, backward, &now, &to, doubt_bytes};
  }
};

// Those that can be changed.
std::vector<Call> FindCalls(const Graph& graph, std::span<const RegionUse> uses) {
  std::vector<OpId> forward_ops;
  std::multimap<OpId, OpId> backward_ops;
  for (OpId id(0); id < graph.end(); ++id.index) {
    if (graph[id].name == kRegionForward) forward_ops.push_back(id);
    if (graph[id].name == kRegionBackward) backward_ops.emplace(graph[id].forward_op, id);
  }
  std::vector<Call> calls;
  for (size_t use = 0; forward_ops.size() == uses.size() && use < uses.size(); ++use) {
    const OpId forward = forward_ops[use];
    if (!uses[use].joint || backward_ops.count(forward) != 1) continue;
    const JointCosts costs(*uses[use].joint);
    const Partition own = costs.PyTorchPartition();
    calls.push_back({use, uses[use].joint.get(), forward, backward_ops.find(forward)->second,
                     uses[use].saved ? costs.Weigh(*uses[use].saved) : own, own});
  }
  return calls;
}

int64_t LargestBytes(const Joint& joint) {
  int64_t bytes = 0;
  for (const Value& value : joint.graph.values) {
    if (value.producer) bytes = std::max(bytes, value.bytes);
  }
  return bytes;
}

// Giving one call its next leaner partition.
struct Move {
  double price = 0;  // Seconds for each byte.
  double freed_bytes = 0;
  const Partition* to = nullptr;
  size_t call = 0;
};

// One joint graph's partitions from PyTorch's own down, each with the price of getting there.
//
// `share` is one call's part of the step: what a block takes beyond its saved values is needed for
// one block at a time, while for a whole model that peak is all that counts. Several calls reach
// what lies between two corners of the convex hull by mixing those; one needs the points between.
std::vector<Move> Descend(std::span<const Partition> partitions, double share, bool mixes) {
  const auto bytes = [share](const Partition* partition) {
    return std::lerp(static_cast<double>(partition->saved_bytes),
                     static_cast<double>(partition->peak_bytes()), share);
  };
  std::vector<const Partition*> leaner;
  for (const Partition& partition : partitions) {
    if (bytes(&partition) < bytes(partitions.data())) leaner.push_back(&partition);
  }
  std::ranges::stable_sort(leaner, {}, bytes);
  std::vector<const Partition*> frontier;  // The leanest first.
  for (const Partition* partition : leaner) {
    if (!frontier.empty() && partition->seconds >= frontier.back()->seconds) continue;
    if (!frontier.empty() && bytes(partition) == bytes(frontier.back())) frontier.pop_back();
    frontier.push_back(partition);
  }

  std::vector<Move> moves;
  for (const Partition* corner = partitions.data(); !frontier.empty();) {
    const auto price = [&](const Partition* to) {
      return (to->seconds - corner->seconds) / (bytes(corner) - bytes(to));
    };
    const Partition* next = std::ranges::min(frontier, {}, price);
    const double cheapest = std::max(price(next), moves.empty() ? 0 : moves.back().price);
    while (corner != next) {
      corner = frontier.back();
      frontier.pop_back();
      if (mixes && corner != next) continue;
      const Partition* from = moves.empty() ? partitions.data() : moves.back().to;
      moves.push_back({cheapest, bytes(from) - bytes(corner), corner});
    }
  }
  return moves;
}

class RegionSearch {
 public:
  RegionSearch(const Profile& profile, std::vector<Call> calls, const PlanOptions& options)
      : profile_(profile), calls_(std::move(calls)), options_(options) {
    options_.effort *= kEffort;
    options_.settle = true;
    const bool host_has_room = options.strategy != Strategy::kRecompute &&
                               options.host_limit_bytes.value_or(profile.device.host_limit_bytes) >=
                                   options.budget_bytes / 4;
    caution_ = host_has_room ? kCautionWithHost : kCaution;
    double all_bytes = 1;
    std::map<const Joint*, std::vector<size_t>> by_joint;
    for (size_t call = 0; call < calls_.size(); ++call) {
      all_bytes += static_cast<double>(calls_[call].own.saved_bytes);
      by_joint[calls_[call].joint].push_back(call);
    }
    for (const auto& [joint, users] : by_joint) {
      std::vector<Partition>& partitions = partitions_.emplace_back(Partitions(*joint));
      partitions.erase(std::remove_if(partitions.begin() + 1, partitions.end(),
                                      [&](const Partition& each) { return !Suits(each, users); }),
                       partitions.end());
      const double share = static_cast<double>(partitions[0].saved_bytes) / all_bytes;
      // The compiler tunes new kernels, and may write out, or keep, one value more than expected.
      // Around a block evictions can make room for that, but not around a whole model.
      const int64_t unexpected_bytes = host_has_room ? 0 : LargestBytes(*joint);
      const int64_t doubt_bytes =
          std::llround(share * static_cast<double>(unexpected_bytes + joint->tuning_bytes));
      for (const size_t call : users) calls_[call].doubt_bytes = doubt_bytes;
      for (const Move& move : Descend(partitions, share, /*mixes=*/users.size() > 1)) {
        for (const size_t call : users) moves_.emplace_back(move).call = call;
      }
    }
    // At one price, a region's earlier calls go first: their values are idle for longer, and a
    // later call is still reading its own while the others' are being brought back.
    std::ranges::stable_sort(moves_, {}, [&](const Move& move) {
      return std::pair(move.price, by_joint[calls_[move.call].joint].front());
    });
    for (const Move& move : moves_) freed_bytes_.push_back(freed_bytes_.back() + move.freed_bytes);
  }

  // Changes `saved` if the step would come closer to its budget, or take less than `time_share`.
  void Improve(std::vector<Saved>& saved, double time_share) {
    const size_t best = Best();
    Score now = Judge(profile_);
    now.second *= time_share;
    if (!(ScoreAfter(best) < now)) return;
    const std::vector<Repartition> changes = ChangesAfter(best);
    for (size_t call = 0; call < calls_.size(); ++call) {
      const Partition& to = *changes[call].to;
      saved[calls_[call].use] = &to == &calls_[call].own ? Saved() : to.saved;
    }
  }

 private:
  // Hundredths of the unplanned peak over the budget, and seconds.
  using Score = std::pair<double, double>;
  using Scores = std::map<size_t, Score>;

  bool Suits(const Partition& partition, std::span<const size_t> users) const {
    return std::ranges::all_of(
        users, [&](size_t call) { return IsSound(profile_.graph, calls_[call].To(partition)); });
  }

  // The choice that frees about `share` of the bytes between two others, and is neither if it can.
  size_t Between(size_t first, size_t last, double share) const {
    if (last - first < 2) return first;
    const double bytes = std::lerp(freed_bytes_[first], freed_bytes_[last], share);
    const size_t made = std::ranges::lower_bound(freed_bytes_, bytes) - freed_bytes_.begin();
    return std::clamp(made, first + 1, last - 1);
  }

  // Tries a grid, and then halves the gaps beside the best. Both go by bytes: many moves in a row
  // may free less than one other, and their scores then differ only by the planner's luck.
  size_t Best() {
    ScoreAfter(0);
    ScoreAfter(moves_.size());
    for (int point = 1; point < kGridPoints; ++point) {
      ScoreAfter(Between(0, moves_.size(), 1.0 * point / kGridPoints));
    }
    for (;;) {
      const auto best = std::ranges::min_element(scores_, {}, &Scores::value_type::second);
      const size_t made = best->first;
      const size_t before = made == 0 ? made : std::prev(best)->first;
      const size_t after = made == moves_.size() ? made : std::next(best)->first;
      if (made <= before + 1 && after <= made + 1) return made;
      ScoreAfter(Between(before, made, 0.5));
      ScoreAfter(Between(made, after, 0.5));
    }
  }

  std::vector<Repartition> ChangesAfter(size_t made) const {
    std::vector<Repartition> changes;
    changes.reserve(calls_.size());
    for (const Call& call : calls_) changes.push_back(call.To(call.own));
    for (const Move& move : std::span(moves_).first(made)) changes[move.call].to = move.to;
    return changes;
  }

  Score Judge(const Profile& profile) const {
    const absl::StatusOr<Plan> plan = MakePlan(profile, options_);
    if (!plan.ok()) return {std::numeric_limits<double>::infinity(), 0};
    const int64_t excess = std::max<int64_t>(plan->peak_bytes - options_.budget_bytes, 0);
    return {std::ceil(100 * static_cast<double>(excess) / static_cast<double>(PeakBytes(profile_))),
            plan->step_seconds};
  }

  Score ScoreAfter(size_t made) {
    const auto [entry, is_new] = scores_.try_emplace(made);
    if (is_new) entry->second = Judge(Repartitioned(profile_, ChangesAfter(made), caution_));
    return entry->second;
  }

  const Profile& profile_;
  std::vector<Call> calls_;
  PlanOptions options_;
  double caution_ = 0;
  std::vector<std::vector<Partition>> partitions_;
  std::vector<Move> moves_;  // The cheapest first. A choice is a number of them, all made.
  std::vector<double> freed_bytes_ = {0};  // By each choice.
  Scores scores_;
};

}  // namespace

int64_t UnpartitionedPeakBytes(const Profile& profile, std::span<const RegionUse> uses) {
  const std::vector<Call> calls = FindCalls(profile.graph, uses);
  std::vector<Repartition> changes;
  changes.reserve(calls.size());
  for (const Call& call : calls) changes.push_back(call.To(call.own));
  return PeakBytes(Repartitioned(profile, changes, /*caution=*/0));
}

std::vector<Saved> ChoosePartitions(const Profile& profile, std::span<const RegionUse> uses,
                                    const PlanOptions& options) {
  std::vector<Saved> saved;
  for (const RegionUse& use : uses) saved.push_back(use.saved);
  const bool untouched = std::ranges::none_of(saved, &Saved::has_value);
  if (untouched && PeakBytes(profile) <= options.budget_bytes) return saved;
  Profile untimed = profile;
  untimed.steps.clear();
  // A GPU that waits for its host would hide every choice's cost, and that of rerunning a region
  // whole, though such a rerun has all of the region's kernels to launch.
  if (profile.device.asynchronous()) {
    for (Op& op : untimed.graph.ops) op.host_seconds = 0;
    untimed.device.link.out_bytes_per_second *= kLinkShare;
    untimed.device.link.in_bytes_per_second *= kLinkShare;
  }
  RegionSearch(untimed, FindCalls(profile.graph, uses), options)
      .Improve(saved, untouched ? kClearlyFaster : 1);
  return saved;
}

}  // namespace lowtide::core
