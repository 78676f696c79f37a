#include "report/page.h"

#include <cmath>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "base/status.h"
#include "graph/lifetime.h"
#include "graph/names.h"
#include "report/advice_text.h"
#include "report/choices.h"
#include "report/course.h"
#include "report/holders.h"
#include "report/modules.h"
#include "report/outlook.h"
#include "report/terminal.h"
#include "report/times.h"

namespace lowtide::core {
namespace {

constexpr int kLargestRows = 8;

// Long lists go to the page as a row of column names followed by rows of cells, and with their
// times in whole nanoseconds, which keeps the file small.
Json Rows(std::initializer_list<const char*> columns) { return Json::array({Json(columns)}); }
// Ops repeat a few strings many times, so they name them by number.
class Strings {
 public:
  size_t Number(const std::string& text) {
    const auto [place, is_new] = numbers_.try_emplace(text, texts_.size());
    if (is_new) texts_.push_back(text);
    return place->second;
  }
  const std::vector<std::string>& texts() const { return texts_; }

 private:
  absl::flat_hash_map<std::string, size_t> numbers_;
  std::vector<std::string> texts_;
};

Json PhaseData(const Profile& profile) {
  Json rows = Rows({"name", "mean", "median", "deviation", "inOps", "ops"});
  for (const PhaseTime& phase : PhaseTimes(profile)) {
    rows.push_back({phase.name, phase.seconds.mean, phase.seconds.median, phase.seconds.deviation,
                    phase.op_seconds, phase.ops});
  }
  return rows;
}

void AddOpsAndModules(const Graph& graph, Json& data) {
  const ModuleTree tree = RollUp(graph);
  Json& modules = data["modules"] = Rows({"name", "path", "parent", "depth", "ops", "forward",
                                          "backward", "parameters", "saved", "atPeak", "held"});
  for (const Module& module : tree.modules) {
    const ModuleTotals& total = module.total;
    modules.push_back({module.name, module.path, module.parent, module.depth, total.ops,
                       total.forward_seconds, total.backward_seconds, total.parameter_bytes,
                       total.saved_bytes, total.peak_bytes, total.held_bytes});
  }
  Strings strings;
  Json& ops = data["ops"] = Rows({"name", "phase", "module", "source", "args", "deviceNs", "hostNs",
                                  "aloneNs", "adds", "peak"});
  for (size_t i = 0; i < graph.ops.size(); ++i) {
    const Op& op = graph.ops[i];
    ops.push_back({strings.Number(op.name), strings.Number(Name(op.phase)), tree.of_op[i],
                   strings.Number(op.source), strings.Number(ArgumentsText(op)),
                   Nanoseconds(op.device_seconds), Nanoseconds(op.host_seconds),
                   Nanoseconds(op.alone_seconds), op.peak_bytes - op.start_bytes, op.peak_bytes});
  }
  data["strings"] = strings.texts();
}

Json CourseData(const Course& course) {
  Json data = {{"momentsNs", Json::array()}, {"phases", Rows({"name", "start", "end"})}};
  for (const double seconds : course.moment_seconds)
    data["momentsNs"].push_back(Nanoseconds(seconds));
  for (const PhaseRun& run : course.phases) {
    data["phases"].push_back({Name(run.phase), run.start_seconds, run.end_seconds});
  }
  // For each kind, how it changes from op to op: mostly not at all.
  for (size_t kind = 0; kind <= kWorkspace; ++kind) {
    Json changes = Json::array();
    int64_t before = 0;
    for (const KindBytes& memory : course.memory) {
      changes.push_back(memory[kind] - std::exchange(before, memory[kind]));
    }
    data["changes"].push_back(std::move(changes));
  }
  return data;
}

Json PeakData(const Graph& graph) {
  const Peak peak = DescribePeak(graph);
  return {{"op", peak.op.index},
          {"bytes", peak.bytes},
          {"byKind", peak.by_kind},
          {"evictable", peak.evictable_bytes}};
}

Json CostData(const Plan& plan) {
  return {{"budget", plan.budget_bytes},
          {"peak", plan.peak_bytes},
          {"seconds", plan.step_seconds},
          {"unplannedSeconds", plan.unplanned_step_seconds},
          {"hostBytes", plan.host_bytes}};
}

Json ChoiceData(const Profile& profile, const Plan& plan) {
  Json rows = Rows({"module", "op", "method", "values", "bytes", "cost"});
  for (const Choice& choice : ListChoices(profile, plan)) {
    rows.push_back({ModuleLabel(choice.module), choice.op, Name(choice.method), choice.values,
                    choice.bytes, choice.cost_seconds});
  }
  return rows;
}

// The saved activations, and whatever else the plan evicts.
Json LifetimeData(const Profile& profile, const Plan& plan) {
  const Graph& graph = profile.graph;
  const std::vector<Method> methods = Methods(graph, &plan);
  const std::vector<std::vector<Span>> residence = Residence(graph, plan.actions);
  const std::vector<Lifetime> lifetimes = Lifetimes(profile);
  Json rows = Rows({"producer", "type", "bytes", "method", "idleNs", "stays"});
  for (size_t i = 0; i < graph.values.size(); ++i) {
    const Value& value = graph.values[i];
    const bool shown = value.kind == Kind::kActivation || methods[i] != Method::kKeep;
    if (!value.saved || !shown || residence[i].empty()) continue;
    Json stays = Json::array();
    for (const Span& span : residence[i]) stays.push_back({span.begin.index, span.end.index});
    rows.push_back({value.producer.index, TypeText({value.dtype, value.shape}), value.bytes,
                    Name(methods[i]), Nanoseconds(lifetimes[i].idle_seconds), std::move(stays)});
  }
  return rows;
}

absl::Status AddMemory(const Profile& profile, const Plan* plan, const ReportProgress& progress,
                       Json& data) {
  LOWTIDE_ASSIGN_OR_RETURN(const Outlook outlook, LookAhead(profile, plan, progress));
  const Plan& shown = plan != nullptr ? *plan : outlook.target;
  // Both are simulated, because the simulator scales op times to the measured step.
  const Plan keep_all;
  LOWTIDE_ASSIGN_OR_RETURN(const Course before, LayOut(profile, &keep_all));
  LOWTIDE_ASSIGN_OR_RETURN(const Course after, LayOut(profile, &shown));
  Json& memory = data["memory"] = {{"peak", PeakData(profile.graph)},
                                   {"overDevice", outlook.over_device},
                                   {"target", CostData(outlook.target)},
                                   {"swapsAlone", outlook.swaps_alone},
                                   {"plan", CostData(shown)},
                                   {"before", CourseData(before)},
                                   {"after", CourseData(after)},
                                   {"choices", ChoiceData(profile, shown)},
                                   {"lifetimes", LifetimeData(profile, shown)},
                                   {"curve", Rows({"peak", "seconds"})},
                                   {"holders", Rows({"label", "bytes"})},
                                   {"held", Rows({"path", "bytes"})}};
  for (size_t kind = 0; kind <= kWorkspace; ++kind) memory["kinds"].push_back(KindName(kind));
  for (const CurvePoint& point : outlook.curve)
    memory["curve"].push_back({point.peak_bytes, point.step_seconds});
  const ModuleTree tree = RollUpFolded(profile.graph);
  const std::vector<TensorGroup> tensors = PeakTensors(profile.graph, tree);
  for (const Holder& holder : PeakHolders(tree, tensors)) {
    memory["holders"].push_back({holder.label, holder.bytes});
  }
  memory["largest"] = Rows({"type", "origin", "module", "source", "count", "bytes"});
  for (const TensorGroup& group : tensors | std::views::take(kLargestRows)) {
    memory["largest"].push_back({group.type, group.origin, tree.modules[group.module].path,
                                 group.source, group.count, group.bytes});
  }
  for (const Module& module : tree.modules) {
    if (module.own.held_bytes == 0) continue;
    memory["held"].push_back({ModuleLabel(module.path), module.own.held_bytes});
  }
  return absl::OkStatus();
}

std::string Filled(const Json& data) {
  // Without "<", no name can close the script element that the data is in.
  const std::string json = absl::StrReplaceAll(
      data.dump(-1, ' ', false, Json::error_handler_t::replace), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(std::string(PageTemplate()), {{"LOWTIDE_DATA", json}});
}

}  // namespace

absl::StatusOr<std::string> Page(const Profile& profile, const Plan* plan,
                                 const ReportProgress& progress) {
  Json data = {{"model", profile.model.name},
               {"device", DeviceLabel(profile)},
               {"capacity", profile.device.capacity_bytes},
               {"torch", profile.torch_version},
               {"seconds", StepSeconds(profile)},
               {"steps", profile.steps.size()},
               {"phases", PhaseData(profile)}};
  AddOpsAndModules(profile.graph, data);
  if (profile.mode != ProfileMode::kTime && HasMemory(profile.graph)) {
    LOWTIDE_RETURN_IF_ERROR(AddMemory(profile, plan, progress, data));
  }
  return Filled(data);
}

std::string AdvicePage(const Advice& advice) {
  return Filled(
      {{"advice", Json::parse(AdviceJson(advice))}, {"recommendation", Recommendation(advice)}});
}

std::string InFrame(const std::string& page) {
  return absl::StrCat(
      R"(<iframe title="Lowtide report" sandbox="allow-scripts" )",
      R"(style="width: 100%; height: 820px; border: 0" srcdoc=")",
      absl::StrReplaceAll(page, {{"&", "&amp;"}, {"\"", "&quot;"}, {"<", "&lt;"}, {">", "&gt;"}}),
      R"("></iframe>)");
}

}  // namespace lowtide::core
