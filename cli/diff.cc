// lowtide diff

#include "report/diff.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "cli/command.h"
#include "report/torch_trace.h"

namespace lowtide::core {
namespace {

struct DiffFlags {
  std::string before;
  std::string after;
};

template <typename Number>
std::vector<OrderedJson> ToJson(const std::vector<Change>& changes) {
  std::vector<OrderedJson> objects;
  for (const Change& change : changes) {
    OrderedJson& object = objects.emplace_back();
    object["name"] = change.name;
    object["before"] = static_cast<Number>(change.before);
    object["after"] = static_cast<Number>(change.after);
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
  OrderedJson json;
  json["phase_seconds"] = ToJson<double>(diff.phase_seconds);
  json["op_seconds"] = ToJson<double>(diff.op_seconds);
  json["module_seconds"] = ToJson<double>(diff.module_seconds);
  json["bytes_at_peak"] = ToJson<int64_t>(diff.peak_bytes);
  json["module_saved_bytes"] = ToJson<int64_t>(diff.module_saved_bytes);
  PrintJson(json);
  return absl::OkStatus();
}

}  // namespace

Work DefineDiff(CLI::App& app) {
  auto given = std::make_shared<DiffFlags>();
  app.add_option("BEFORE", given->before, "A profile, or a torch.profiler trace")->required();
  app.add_option("AFTER", given->after, "Another")->required();
  return [given](const Context& context) { return RunDiff(*given, context); };
}

}  // namespace lowtide::core
