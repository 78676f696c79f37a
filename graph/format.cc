#include "graph/format.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "graph/check.h"
#include "graph/lifetime.h"
#include "graph/records.h"

namespace lowtide::core {
namespace {

// Release 0.1 has an op's tensors only as text: "f32[8,4], f32[4] and 3 more".
void AddTensors(Json& profile) {
  for (Json& op : profile["ops"]) {
    if (op.contains("tensors") || !op.contains("arguments") || !op["arguments"].is_string())
      continue;
    const auto text = op["arguments"].get<std::string>();
    const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(text, " and ");
    Json tensors = Json::array();
    for (const std::string_view word : absl::StrSplit(parts.first, ", ")) {
      const std::optional<TensorType> type = ParseTensorType(word);
      if (type) tensors.push_back({{"dtype", type->dtype.name}, {"shape", type->shape}});
    }
    op["tensors"] = std::move(tensors);
    if (int32_t more = 0; absl::SimpleAtoi(absl::StripSuffix(parts.second, " more"), &more)) {
      op["unlisted_tensors"] = more;
    }
  }
}

}  // namespace

absl::StatusOr<Profile> LoadProfile(const std::string& path) {
  return LoadRecord<Profile>(path, kProfileFormat, CheckProfile, AddTensors);
}

absl::StatusOr<Plan> LoadPlan(const std::string& path) {
  return LoadRecord<Plan>(path, kPlanFormat, CheckPlan);
}

absl::Status SaveProfile(const Profile& profile, const std::string& path) {
  OrderedJson json = profile;
  json["peak_bytes"] = PeakBytes(profile);
  json["step_seconds"] = StepSeconds(profile);
  const std::vector<double> cumulative = CumulativeSeconds(profile);
  for (size_t i = 0; i < cumulative.size(); ++i) {
    json["ops"][i].update({{"arguments", ArgumentsText(profile.graph.ops[i])},
                           {"cumulative_seconds", cumulative[i]},
                           {"id", i}});
  }
  const std::vector<Lifetime> lifetimes = Lifetimes(profile);
  for (size_t i = 0; i < lifetimes.size(); ++i) {
    json["values"][i].update(lifetimes[i]);
    json["values"][i]["id"] = i;
  }
  return WriteFile(path, RecordFileText(json, kProfileFormat));
}

absl::Status SavePlan(const Plan& plan, const std::string& path) {
  return WriteFile(path, RecordFileText(plan, kPlanFormat));
}

}  // namespace lowtide::core
