// Wraps hand-made actions for the validator.

#ifndef LOWTIDE_TESTS_PLANNER_SUPPORT_H_
#define LOWTIDE_TESTS_PLANNER_SUPPORT_H_

#include <algorithm>
#include <set>
#include <vector>

#include "graph/plan.h"
#include "graph/profile.h"
#include "planner/simulator.h"

namespace lowtide::core {

inline Plan PlanOf(const Profile& profile, const std::vector<Action>& actions, const Cost& cost) {
  Plan plan;
  plan.peak_bytes = cost.peak_bytes;
  plan.host_bytes = cost.host_bytes;
  plan.ops.resize(profile.graph.ops.size());
  plan.actions = actions;
  std::set<ValueId> named;
  for (const Action& action : actions) named.insert(action.value);
  for (const ValueId id : named) {
    const OpId producer = profile.graph[id].producer;
    const std::vector<ValueId>& outputs = profile.graph[producer].outputs;
    const auto output = static_cast<int32_t>(std::ranges::find(outputs, id) - outputs.begin());
    plan.values.push_back({.id = id, .producer = producer, .output = output});
  }
  return plan;
}

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_PLANNER_SUPPORT_H_
