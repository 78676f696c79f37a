#include "planner/cut.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "planner/flow.h"

namespace lowtide::core {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// A second for a kilobyte: memory is then all that counts.
constexpr double kHighestPrice = 1e-3;
// The share of the link's time before the peak that a real plan gets to use.
constexpr double kLinkUse = 0.9;
constexpr int kMostCuts = 16;
constexpr int64_t kVisitsPerWork = 32;

}  // namespace

PeakProblem::PeakProblem(const Step& step, Means means, Purpose purpose, OpId first, Slot slot)
    : step_(step),
      means_(means),
      purpose_(purpose),
      peak_slot_(slot),
      peak_op_(OpAt(slot)),
      roles_(step.values.size(), Role::kFree),
      pinned_(step.values.size()),
      fixed_bytes_(step.ops[peak_op_].peak_bytes) {
  double out_rate = kInfinity;
  double in_rate = kInfinity;
  for (ValueId id(0); id < step.values.end_id(); ++id.index) {
    const StepValue& value = step.values[id];
    if (value.producer < first || value.producer >= peak_op_ ||
        std::ranges::any_of(value.busy, [&](Range busy) { return busy.contains(peak_slot_); })) {
      continue;
    }
    if (value.freed <= peak_op_) {
      roles_[id] = Role::kGone;
    } else {
      roles_[id] = value.busy.back().begin > peak_slot_ ? Role::kIdle : Role::kUnused;
      fixed_bytes_ -= value.bytes;
    }
    if (!value.swappable) continue;
    swappable_bytes_ += value.bytes;
    out_rate = std::min(out_rate, value.out_seconds / static_cast<double>(value.bytes));
    in_rate = std::min(in_rate, value.in_seconds / static_cast<double>(value.bytes));
  }
  swappable_bytes_ = std::min(swappable_bytes_, means.host_limit_bytes);
  if (swappable_bytes_ == 0) return;
  hidden_rate_ = stalled_rate_ = out_rate + in_rate;
  if (!step.asynchronous) return;

  // Copies out are hidden while they take no longer than the compute before the peak, which they
  // themselves slow down a little.
  double before_peak = 0;
  for (OpId op(0); op < peak_op_; ++op.index) before_peak += step.ops[op].device_seconds;
  hidden_rate_ *= step.copy_interference;
  stalled_rate_ = out_rate + in_rate * step.copy_interference;
  if (purpose == Purpose::kStart) {
    before_peak = step.ops[peak_op_].start_seconds * kLinkUse;
    hidden_rate_ *= step.device_weight;
  }
  hidden_bytes_ = static_cast<int64_t>(
      std::min(std::ceil(before_peak / (out_rate * (1 - step.copy_interference))),
               static_cast<double>(swappable_bytes_)));
}

double PeakProblem::RerunSeconds(OpId op) const {
  if (purpose_ == Purpose::kBound && step_.asynchronous) return step_.ops[op].rerun_seconds;
  return step_.ops[op].rerun_price + step_.action_seconds * step_.host_weight;
}

bool PeakProblem::CanRecompute(ValueId value) const {
  return means_.recompute && step_.values[value].recomputable && pinned_[value] == 0;
}

void PeakProblem::Split(int segments) {
  const int ops = peak_op_.index;
  IdVector<ValueId, int> last_read(step_.values.size());
  for (OpId op(0); op < peak_op_; ++op.index) {
    for (const ValueId input : step_.ops[op].inputs) last_read[input] = op.index;
  }
  // Before each op: the bytes saved so far, and the bytes that later ops still read.
  std::vector<int64_t> saved(ops + 2);
  std::vector<int64_t> width(ops + 2);
  for (ValueId id(0); id < step_.values.end_id(); ++id.index) {
    const StepValue& value = step_.values[id];
    if (roles_[id] == Role::kIdle) saved[value.producer.index + 1] += value.bytes;
    if (roles_[id] == Role::kFree || last_read[id] == 0) continue;
    width[value.producer.index + 1] += value.bytes;
    width[last_read[id] + 1] -= value.bytes;
  }
  std::partial_sum(saved.begin(), saved.end(), saved.begin());
  std::partial_sum(width.begin(), width.end(), width.begin());

  const double length = static_cast<double>(saved.back() + 1) / segments;
  const auto rank = [&](int op) {
    const double place = static_cast<double>(saved[op]) / length;
    return std::pair(width[op], std::abs(place - std::round(place)));
  };
  std::vector<int> borders(segments + 1, 0);
  for (int op = 1; op < ops; ++op) {
    int& border = borders[std::lround(static_cast<double>(saved[op]) / length)];
    if (border == 0 || rank(op) < rank(border)) border = op;
  }
  borders.front() = borders.back() = 0;
  std::ranges::sort(borders);
  for (ValueId id(0); id < step_.values.end_id(); ++id.index) {
    const auto next =
        std::ranges::upper_bound(borders, std::max(step_.values[id].producer.index, 0));
    pinned_[id] = next != borders.end() && *next <= last_read[id] ? 1 : 0;
  }
}

PeakProblem::Solution PeakProblem::Solve(double price) {
  // The source's side has the values that are needed after the peak, and the ops that are rerun.
  FlowNetwork network;
  IdVector<OpId, int> op_nodes(peak_op_.index, -1);
  IdVector<ValueId, int> value_nodes(step_.values.size(), -1);
  const auto need = [&](int from, ValueId id) {
    if (value_nodes[id] < 0) value_nodes[id] = network.AddNode();
    network.AddEdge(from, value_nodes[id], kInfinity);
  };
  for (OpId op(peak_op_.index - 1); op; --op.index) {
    for (const ValueId id : step_.ops[op].outputs) {
      const StepValue& value = step_.values[id];
      if (roles_[id] != Role::kIdle && value_nodes[id] < 0) continue;
      if (CanRecompute(id) && op_nodes[op] < 0) op_nodes[op] = network.AddNode();
      const double cost =
          value.stable || value.saved ? price * static_cast<double>(value.bytes) : kInfinity;
      network.AddEdge(roles_[id] == Role::kIdle ? FlowNetwork::kSource : value_nodes[id],
                      CanRecompute(id) ? op_nodes[op] : FlowNetwork::kSink, cost);
    }
    if (op_nodes[op] < 0) continue;
    network.AddEdge(op_nodes[op], FlowNetwork::kSink, RerunSeconds(op));
    for (const ValueId id : step_.ops[op].inputs) {
      if (roles_[id] == Role::kGone) need(op_nodes[op], id);
    }
  }
  work_ += network.Cut() / kVisitsPerWork + peak_op_.index / 4;

  Solution solution{.rerun = IdVector<OpId, uint8_t>(peak_op_.index), .price = price};
  for (OpId op(0); op < peak_op_; ++op.index) {
    solution.rerun[op] = op_nodes[op] >= 0 && network.OnSourceSide(op_nodes[op]) ? 1 : 0;
  }
  Total(solution);
  AddSwaps(solution);
  return solution;
}

void PeakProblem::Total(Solution& solution) const {
  solution.seconds = 0;
  solution.bytes = fixed_bytes_;
  IdVector<ValueId, uint8_t> read(step_.values.size());
  for (OpId op(peak_op_.index - 1); op; --op.index) {
    const bool rerun = solution.rerun[op] != 0;
    for (const ValueId id : step_.ops[op].outputs) {
      const bool needed = roles_[id] == Role::kIdle || (roles_[id] == Role::kGone && read[id] != 0);
      if (needed && !(rerun && CanRecompute(id))) solution.bytes += step_.values[id].bytes;
    }
    if (!rerun) continue;
    solution.seconds += RerunSeconds(op);
    for (const ValueId id : step_.ops[op].inputs) read[id] = 1;
  }
}

void PeakProblem::AddSwaps(Solution& solution) const {
  const int64_t hidden = solution.price > hidden_rate_ ? hidden_bytes_ : 0;
  const int64_t stalled = solution.price > stalled_rate_ ? swappable_bytes_ - hidden_bytes_ : 0;
  solution.swap_bytes = hidden + stalled;
  solution.bytes -= solution.swap_bytes;
  solution.seconds +=
      hidden_rate_ * static_cast<double>(hidden) + stalled_rate_ * static_cast<double>(stalled);
}

// Each solution is a line of cost against price. The next price to try is where two lines cross.
PeakProblem::Bracket PeakProblem::Enclose(int64_t limit_bytes) {
  const auto cost = [limit_bytes](const Solution& solution, double price) {
    return solution.seconds + price * static_cast<double>(solution.bytes - limit_bytes);
  };
  Bracket bracket{Solve(0), Solve(kHighestPrice)};
  if (bracket.over.bytes <= limit_bytes) bracket.under = bracket.over;
  if (bracket.under.bytes > limit_bytes) bracket.over = bracket.under;
  for (int cuts = 0; cuts < kMostCuts && bracket.over.bytes > bracket.under.bytes; ++cuts) {
    const double price = std::max(0.0, bracket.under.seconds - bracket.over.seconds) /
                         static_cast<double>(bracket.over.bytes - bracket.under.bytes);
    Solution solution = Solve(price);
    const double least = cost(solution, price);
    bracket.bound_seconds = std::max(bracket.bound_seconds, least);
    if (least >= cost(bracket.over, price) * (1 - 1e-4)) {
      bracket.over.price = bracket.under.price = price;
      break;
    }
    (solution.bytes > limit_bytes ? bracket.over : bracket.under) = std::move(solution);
  }
  return bracket;
}

PeakProblem::Solution PeakProblem::Blend(const Bracket& bracket, int64_t limit_bytes) const {
  const auto blend = [&](int ops) {
    Solution solution = bracket.over;
    std::copy_n(bracket.under.rerun.begin(), ops, solution.rerun.begin());
    Total(solution);
    solution.swap_bytes = bracket.under.swap_bytes;
    solution.bytes -= solution.swap_bytes;
    return solution;
  };
  int least = 0;
  for (int most = peak_op_.index; least < most;) {
    const int middle = std::midpoint(least, most);
    if (blend(middle).bytes <= limit_bytes) {
      most = middle;
    } else {
      least = middle + 1;
    }
  }
  return blend(least);
}

Choices PeakProblem::ToChoices(const Solution& solution) const {
  Choices choices;
  for (ValueId id(0); id < step_.values.end_id(); ++id.index) {
    const StepValue& value = step_.values[id];
    if (roles_[id] == Role::kFree || !CanRecompute(id)) continue;
    if (roles_[id] != Role::kUnused && solution.rerun[value.producer] == 0) continue;
    if (value.saved && solution.price * static_cast<double>(value.bytes) <
                           2 * step_.action_seconds * step_.host_weight) {
      continue;
    }
    const auto next = std::ranges::upper_bound(value.busy, peak_slot_, {}, &Range::begin);
    choices.push_back({id, {Eviction{.slot = (next - 1)->end}}});
  }
  return choices;
}

double LowerBoundSeconds(const Step& step, int64_t budget_bytes, Means means) {
  if (budget_bytes >= step.peak_bytes) return step.seconds;
  // On a GPU, added work may fill time in which the device waited for the host.
  double busy_seconds = step.seconds;
  if (step.asynchronous) {
    busy_seconds = 0;
    for (const StepOp& op : step.ops) busy_seconds += op.device_seconds;
  }
  PeakProblem problem(step, means, PeakProblem::Purpose::kBound);
  return std::max(step.seconds, busy_seconds + problem.Enclose(budget_bytes).bound_seconds);
}

}  // namespace lowtide::core
