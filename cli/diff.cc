// lowtide diff

#include "report/diff.h"

#include <iostream>
#include <memory>

#include "cli/command.h"
#include "cli/json.h"
#include "graph/status.h"
#include "report/torch_trace.h"

namespace lowtide::core {
namespace {

struct DiffFlags {
  std::string before;
  std::string after;
};

template <typename Number>
std::vector<JsonObject> ToJson(const std::vector<Change>& changes) {
  std::vector<JsonObject> objects;
  for (const Change& change : changes) {
    JsonObject& object = objects.emplace_back();
    object.Set("name", change.name);
    object.Set("before", static_cast<Number>(change.before));
    object.Set("after", static_cast<Number>(change.after));
  }
  return objects;
}

absl::Status RunDiff(const DiffFlags& flags, const Context& context) {
  LOWTIDE_ASSIGN_OR_RETURN(const Profile before, LoadProfileOrTrace(flags.before));
  LOWTIDE_ASSIGN_OR_RETURN(const Profile after, LoadProfileOrTrace(flags.after));
  if (!context.json) {
    std::cout << DiffText(before, after);
    return absl::OkStatus();
  }
  const ProfileDiff diff = Diff(before, after);
  JsonObject json;
  json.Set("phase_seconds", ToJson<double>(diff.phase_seconds));
  json.Set("op_seconds", ToJson<double>(diff.op_seconds));
  json.Set("module_seconds", ToJson<double>(diff.module_seconds));
  json.Set("bytes_at_peak", ToJson<int64_t>(diff.peak_bytes));
  json.Set("module_saved_bytes", ToJson<int64_t>(diff.module_saved_bytes));
  json.Print();
  return absl::OkStatus();
}

}  // namespace

Work DefineDiff(Flags& flags) {
  auto given = std::make_shared<DiffFlags>();
  flags.Positional("BEFORE", &given->before, "A profile, or a torch.profiler trace");
  flags.Positional("AFTER", &given->after, "Another");
  return [given](const Context& context) { return RunDiff(*given, context); };
}

}  // namespace lowtide::core
