// Profiles and plans as JSON files; see docs/formats.md. What loads is safe to index into.

#ifndef LOWTIDE_GRAPH_FORMAT_H_
#define LOWTIDE_GRAPH_FORMAT_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

absl::StatusOr<Profile> LoadProfile(const std::string& path);
absl::Status SaveProfile(const Profile& profile, const std::string& path);

absl::StatusOr<Plan> LoadPlan(const std::string& path);
absl::Status SavePlan(const Plan& plan, const std::string& path);

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_FORMAT_H_
