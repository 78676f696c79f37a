#include "report/shortfall.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/units.h"
#include "graph/names.h"
#include "planner/search.h"
#include "planner/simulator.h"
#include "planner/step.h"

namespace lowtide::core {
namespace {

enum Use : uint8_t { kWeights, kOptimizer, kGradients, kInputs, kInUse, kIdle, kOther, kUses };

constexpr std::array<const char*, kUses> kUseNames = {"weights and buffers",
                                                      "optimizer state",
                                                      "gradients",
                                                      "inputs",
                                                      "activations in use",
                                                      "activations kept for backward",
                                                      "temporaries and workspace"};

using Holdings = std::array<int64_t, kUses>;

Use UseOf(Kind kind, bool in_use) {
  switch (kind) {
    case Kind::kParameter:
    case Kind::kBuffer:
      return kWeights;
    case Kind::kOptimizerState:
      return kOptimizer;
    case Kind::kGradient:
      return kGradients;
    case Kind::kInput:
      return kInputs;
    case Kind::kActivation:
      return in_use ? kInUse : kIdle;
    case Kind::kTemporary:
      break;
  }
  return kOther;
}

Holdings HoldingsAt(const Profile& profile, const Step& step, const Plan& plan, OpId op) {
  IdVector<ValueId, uint8_t> dropped(step.values.size());
  IdVector<ValueId, uint8_t> held(step.values.size());
  for (const Action& action : plan.actions) {
    if (action.op > op) break;
    dropped[action.value] = action.verb == Verb::kDrop ? 1 : 0;
    if (action.verb == Verb::kHold || action.verb == Verb::kRecompute) held[action.value] = 1;
    if (action.verb == Verb::kRelease) held[action.value] = 0;
  }
  Holdings holdings{};
  int64_t counted = 0;
  for (ValueId id(0); id < step.values.end_id(); ++id.index) {
    const StepValue& value = step.values[id];
    const bool plain = op < value.freed && value.overwriter != op;
    if (value.producer > op || dropped[id] != 0 || !(plain || (held[id] != 0 && !value.saved)))
      continue;
    const bool in_use =
        std::ranges::any_of(value.busy, [op](Range busy) { return busy.contains(OpSlot(op)); });
    holdings[UseOf(profile.graph[id].kind, in_use)] += value.bytes;
    counted += value.bytes;
  }
  holdings[kOther] += std::max<int64_t>(plan.peak_bytes - counted, 0);
  return holdings;
}

std::string ListHoldings(const Holdings& holdings, int64_t peak_bytes) {
  std::vector<std::pair<int64_t, const char*>> sorted;
  for (size_t i = 0; i < holdings.size(); ++i) {
    if (holdings[i] > peak_bytes / 100) sorted.emplace_back(holdings[i], kUseNames[i]);
  }
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& part) { return part.first; });
  return absl::StrJoin(sorted, ", ", [](std::string* text, const auto& part) {
    absl::StrAppend(text, FormatBytes(part.first), " is ", part.second);
  });
}

std::vector<std::string> Remedies(const Profile& profile, const Step& step, const Plan& plan,
                                  const PlanOptions& options, const Holdings& holdings) {
  std::vector<std::string> remedies = {"Raise the budget to " + FormatAtLeast(plan.peak_bytes)};
  const int64_t host_limit = options.host_limit_bytes.value_or(profile.device.host_limit_bytes);
  const bool lower_exists =
      FloorBytes(step, {.host_limit_bytes = step.peak_bytes}) < plan.peak_bytes;
  if (lower_exists) {
    if ((options.strategy == Strategy::kRecompute && host_limit > 0) ||
        options.strategy == Strategy::kSwap) {
      remedies.emplace_back("use the strategy best");
    }
    if (host_limit == 0 ||
        (options.strategy != Strategy::kRecompute && host_limit < step.peak_bytes)) {
      remedies.push_back(absl::StrCat("raise the host limit from ", FormatBytes(host_limit)));
    }
  }
  const int64_t notable = plan.peak_bytes / 10;
  if (holdings[kInUse] + holdings[kIdle] + holdings[kInputs] + holdings[kOther] > notable) {
    remedies.emplace_back("use a smaller batch with gradient accumulation");
  }
  if (holdings[kOptimizer] > notable) remedies.emplace_back("use an 8-bit optimizer");
  if (holdings[kWeights] + holdings[kGradients] > plan.peak_bytes / 2) {
    remedies.emplace_back("train fewer or lower-precision weights");
  }
  if (remedies.size() > 1) remedies.back().insert(0, "or ");
  return remedies;
}

}  // namespace

std::string ExplainShortfall(const Profile& profile, const Plan& plan, const PlanOptions& options) {
  std::string text =
      absl::StrCat(FormatBytes(options.budget_bytes), " is ",
                   FormatBytes(plan.peak_bytes - options.budget_bytes),
                   " below the lowest reachable peak, ", FormatAtLeast(plan.peak_bytes), ".");
  const Step step = Digest(profile);
  const absl::StatusOr<Cost> cost = Simulate(step, plan.actions);
  if (!cost.ok() || !cost->peak_op) return text + " Raise the budget.";

  const Op& op = profile.graph[cost->peak_op];
  const Holdings holdings = HoldingsAt(profile, step, plan, cost->peak_op);
  absl::StrAppend(&text, " At that peak (", absl::Utf8SafeCEscape(op.name),
                  op.module.empty() ? "" : " in ", absl::Utf8SafeCEscape(op.module), ", ",
                  Name(op.phase), "), ", ListHoldings(holdings, plan.peak_bytes), ". ",
                  absl::StrJoin(Remedies(profile, step, plan, options, holdings), ", "), ".");
  return text;
}

absl::StatusOr<Plan> PlanOrExplain(const Profile& profile, const PlanOptions& options) {
  Plan lowest;
  absl::StatusOr<Plan> plan = MakePlan(profile, options, &lowest);
  if (!absl::IsResourceExhausted(plan.status())) return plan;
  return absl::ResourceExhaustedError(ExplainShortfall(profile, lowest, options));
}

}  // namespace lowtide::core
