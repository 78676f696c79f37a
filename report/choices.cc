#include "report/choices.h"

#include <algorithm>
#include <functional>
#include <string_view>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "report/modules.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

// Empty if there is none.
std::string Mismatch(const Profile& profile, const Plan& plan) {
  const Graph& graph = profile.graph;
  if (profile.mode == ProfileMode::kTime) return "this one has times only";
  if (plan.device_type != profile.device.type) {
    return absl::StrCat("it is for ", Printable(plan.device_type), ", not ",
                        Printable(profile.device.type));
  }
  if (plan.ops.size() != graph.ops.size()) {
    return absl::StrCat("it has ", FormatCount(std::ssize(plan.ops), "op"), ", not ",
                        graph.ops.size());
  }
  if (!std::ranges::equal(plan.ops, graph.ops, {}, &PlannedOp::signature, &Op::signature)) {
    return "its ops are different";
  }
  const auto is_known = [&](ValueId id) { return id && id.index < std::ssize(graph.values); };
  const auto is_same = [&](const PlannedValue& value) {
    return is_known(value.id) && graph[value.id].producer == value.producer &&
           graph[value.id].bytes == value.bytes;
  };
  // With partitions, the unplanned peak is that of PyTorch's own, which the profile did not have.
  if (!std::ranges::all_of(plan.values, is_same) ||
      !std::ranges::all_of(plan.actions, is_known, &Action::value) ||
      (!plan.partitions && plan.unplanned_peak_bytes != PeakBytes(profile))) {
    return "its sizes are different";
  }
  return "";
}

// And not only made again for a rerun to read.
bool IsEvicted(const Graph& graph, const PlannedValue& value) {
  return value.method == Method::kSwap ||
         (value.method == Method::kRecompute && graph[value.id].saved);
}

// What is paged goes by its kind, as the op that last wrote it says little.
std::string_view PagedLabel(Kind kind) {
  switch (kind) {
    case Kind::kParameter:
    case Kind::kBuffer:
      return "(weights)";
    case Kind::kGradient:
      return "(gradients)";
    case Kind::kOptimizerState:
      return "(optimizer state)";
    default:
      return "(other tensors)";
  }
}

}  // namespace

absl::Status CheckPlanIsFor(const Profile& profile, const Plan& plan) {
  const std::string mismatch = Mismatch(profile, plan);
  if (mismatch.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("The plan was made from another profile: ", mismatch,
                   ". Give the profile that it was made from, or plan again."));
}

std::vector<Method> Methods(const Graph& graph, const Plan* plan) {
  std::vector<Method> methods(graph.values.size(), Method::kKeep);
  if (plan == nullptr) return methods;
  for (const PlannedValue& value : plan->values) {
    if (IsEvicted(graph, value)) methods[static_cast<size_t>(value.id.index)] = value.method;
  }
  return methods;
}

std::vector<Choice> ListChoices(const Profile& profile, const Plan& plan) {
  const Graph& graph = profile.graph;
  const ModuleTree tree = RollUpFolded(graph);
  absl::flat_hash_map<std::tuple<size_t, std::string_view, Method>, size_t> places;
  absl::flat_hash_set<ValueId> counted;
  std::vector<Choice> choices;
  for (const PlannedValue& value : plan.values) {
    if (!IsEvicted(graph, value)) continue;
    const OpId producer = graph[value.id].saved ? value.producer : OpId();
    const size_t module = producer ? tree.of_op[static_cast<size_t>(producer.index)] : 0;
    const std::string_view op =
        producer ? std::string_view(graph[producer].name) : PagedLabel(graph[value.id].kind);
    const auto [place, is_new] = places.try_emplace({module, op, value.method}, choices.size());
    if (is_new) {
      choices.push_back(
          {.module = tree.modules[module].path, .op = std::string(op), .method = value.method});
    }
    Choice& choice = choices[place->second];
    choice.cost_seconds += value.cost_seconds;
    ValueId storage = value.id;
    while (!producer && graph[storage].overwrites) storage = graph[storage].overwrites;
    if (!counted.insert(storage).second) continue;
    ++choice.values;
    choice.bytes += value.bytes;
  }
  std::ranges::stable_sort(choices, std::greater(), &Choice::bytes);
  return choices;
}

}  // namespace lowtide::core
