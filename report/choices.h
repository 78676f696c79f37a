// What a plan evicts, gathered by where it was made.

#ifndef LOWTIDE_REPORT_CHOICES_H_
#define LOWTIDE_REPORT_CHOICES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

// Fails with InvalidArgument unless the plan's ids and sizes are those of the profile.
absl::Status CheckPlanIsFor(const Profile& profile, const Plan& plan);

// Indexed by ValueId. With no plan all are kept, and so is a value that only reruns read.
std::vector<Method> Methods(const Graph& graph, const Plan* plan);

// The saved outputs of one op in one module, with repeated blocks folded, that are evicted the same
// way.
struct Choice {
  std::string module;
  std::string op;
  Method method = Method::kSwap;
  int64_t values = 0;
  int64_t bytes = 0;
  double cost_seconds = 0;
};

// Largest first. The plan must be for the profile.
std::vector<Choice> ListChoices(const Profile& profile, const Plan& plan);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_CHOICES_H_
