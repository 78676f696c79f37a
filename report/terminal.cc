#include "report/terminal.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "graph/names.h"
#include "report/choices.h"
#include "report/holders.h"
#include "report/memory.h"
#include "report/modules.h"
#include "report/regions.h"
#include "report/text.h"
#include "report/times.h"

namespace lowtide::core {
namespace {

// A report should fit on a screen or two; the page and the CSV file have every row.
constexpr size_t kTreeRows = 20;
constexpr size_t kListRows = 10;
constexpr size_t kHolderRows = 5;
constexpr size_t kChoiceRows = 20;

std::string BytesCell(int64_t bytes) { return bytes == 0 ? "" : FormatBytes(bytes); }
std::string SecondsCell(double seconds) { return seconds == 0 ? "" : FormatSeconds(seconds); }
double Real(int64_t bytes) { return static_cast<double>(bytes); }

// The positions of the `count` highest scores, highest first and earlier before later.
std::vector<size_t> Highest(const std::vector<double>& scores, size_t count) {
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return scores[i]; });
  std::erase_if(order, [&](size_t i) { return scores[i] <= 0; });
  order.resize(std::min(count, order.size()));
  return order;
}

std::string PhaseSection(const Profile& profile) {
  Table table({Left("phase"), Right("mean"), Right("median"), Right("std dev"), Right("in ops"),
               Right("ops")});
  for (const PhaseTime& phase : PhaseTimes(profile)) {
    table.Add({phase.name, SecondsCell(phase.seconds.mean), SecondsCell(phase.seconds.median),
               SecondsCell(phase.seconds.deviation), FormatSeconds(phase.op_seconds),
               absl::StrCat(phase.ops)});
  }
  return Section(profile.steps.empty()
                     ? "Phases (no whole step was timed)"
                     : absl::StrCat("Phases, over ", FormatCount(std::ssize(profile.steps), "step"),
                                    " after warm-up"),
                 table);
}

std::string ModuleSection(const ModuleTree& tree) {
  if (tree.modules.size() == 1) return "";
  // A parent scores at least what its child does, so the rows chosen form a tree.
  const ModuleTotals& whole = tree.modules[0].total;
  const auto share = [](double part, double all) { return all > 0 ? part / all : 0; };
  std::vector<double> scores;
  scores.reserve(tree.modules.size());
  for (const Module& module : tree.modules) {
    scores.push_back(std::max(share(module.total.seconds(), whole.seconds()),
                              share(Real(module.total.peak_bytes), Real(whole.peak_bytes))));
  }
  std::vector<size_t> rows = Highest(scores, kTreeRows);
  std::ranges::sort(rows);

  Table table({Left("module"), Right("forward"), Right("backward"), Right("time"),
               Right("parameters"), Right("saved"), Right("at peak")});
  for (const size_t row : rows) {
    const Module& module = tree.modules[row];
    const ModuleTotals& total = module.total;
    table.Add({row == 0 ? "(all)"
                        : std::string(2 * static_cast<size_t>(module.depth - 1), ' ') + module.name,
               SecondsCell(total.forward_seconds), SecondsCell(total.backward_seconds),
               FormatShare(total.seconds(), whole.seconds()), BytesCell(total.parameter_bytes),
               BytesCell(total.saved_bytes), BytesCell(total.peak_bytes)});
  }
  return Section("Modules", table);
}

std::string PeakSection(const Graph& graph) {
  const Peak peak = DescribePeak(graph);
  std::vector<double> sizes(peak.by_kind.size());
  std::ranges::transform(peak.by_kind, sizes.begin(), Real);
  Table table({Left(""), Right(""), Right("")});
  for (const size_t kind : Highest(sizes, sizes.size())) {
    table.Add({KindName(kind), FormatBytes(peak.by_kind[kind]),
               FormatShare(sizes[kind], Real(peak.bytes))});
  }
  const Op& op = graph[peak.op];
  return absl::StrCat(Section(absl::StrCat("The peak, at op ", peak.op.index, " (", Name(op.phase),
                                           " ", Printable(op.name), op.module.empty() ? "" : " in ",
                                           Printable(op.module), ")"),
                              table),
                      "  A plan can evict ", FormatBytes(peak.evictable_bytes), " (",
                      FormatShare(Real(peak.evictable_bytes), Real(peak.bytes)), ") of it.\n");
}

std::string HolderSection(const ModuleTree& tree) {
  std::vector<double> sizes;
  sizes.reserve(tree.modules.size());
  for (const Module& module : tree.modules) sizes.push_back(Real(module.own.held_bytes));
  Table table({Left(""), Right("")});
  for (const size_t row : Highest(sizes, kHolderRows)) {
    table.Add({ModuleLabel(tree.modules[row].path), FormatBytes(tree.modules[row].own.held_bytes)});
  }
  return Section(
      absl::StrCat("Held by the program itself at the peak, beside weights and gradients: ",
                   FormatBytes(tree.modules[0].total.held_bytes)),
      table);
}

std::string LargestSection(const Graph& graph, const ModuleTree& tree) {
  std::vector<TensorGroup> groups = PeakTensors(graph, tree);
  groups.resize(std::min(groups.size(), kHolderRows));
  Table table({Left("tensor"), Left("made by"), Left("module"), Right("count"), Right("size"),
               Left("source")});
  for (const TensorGroup& group : groups) {
    table.Add({group.type, group.origin, tree.modules[group.module].path, absl::StrCat(group.count),
               FormatBytes(group.bytes), group.source});
  }
  return Section("The largest tensors at the peak", table);
}

std::string SlowestSection(const Graph& graph) {
  std::vector<OpGroup> groups = GroupOps(graph);
  groups.resize(std::min(groups.size(), kListRows));
  const double whole = OpSeconds(graph);
  Table table({Left("op"), Left("phase"), Right("calls"), Right("time"), Right("share"),
               Right("alone"), Left("arguments")});
  for (const OpGroup& group : groups) {
    const Op& op = graph[group.first];
    table.Add({op.name, Name(op.phase), absl::StrCat(group.calls), FormatSeconds(group.seconds),
               FormatShare(group.seconds, whole), SecondsCell(group.alone_seconds),
               ArgumentsText(op)});
  }
  return Section("Slowest ops", table);
}

std::string OverBudgetSection(const Graph& graph, int64_t budget_bytes) {
  const std::optional<Span> interval = OverBudget(graph, budget_bytes);
  if (!interval) return absl::StrCat("\nThe step stays inside ", FormatBytes(budget_bytes), ".\n");
  std::vector<double> rises(graph.ops.size(), 0);
  double seconds = 0;
  for (OpId id = interval->begin; id < interval->end; ++id.index) {
    rises[static_cast<size_t>(id.index)] = Real(graph[id].peak_bytes - graph[id].start_bytes);
    seconds += graph[id].device_seconds;
  }
  std::vector<size_t> rows = Highest(rises, kListRows);
  std::ranges::sort(rows);
  Table table(
      {Right("at"), Left("op"), Left("phase"), Right("adds"), Right("peak"), Left("module")});
  for (const size_t row : rows) {
    const Op& op = graph.ops[row];
    table.Add({absl::StrCat(row), op.name, Name(op.phase),
               FormatBytes(op.peak_bytes - op.start_bytes), FormatBytes(op.peak_bytes), op.module});
  }
  return absl::StrCat("\nOver ", FormatBytes(budget_bytes), " from op ", interval->begin.index,
                      " to op ", interval->end.index - 1, ", ",
                      FormatShare(seconds, OpSeconds(graph)), " of the time",
                      table.empty() ? "\n" : "; these add the most\n", table.Text());
}

std::string MspsCell(int64_t bytes, double seconds) {
  // The bound keeps the rate inside an int64_t.
  const bool is_free = seconds <= Real(bytes) * 1e-18;
  return is_free ? "free" : absl::StrCat(FormatBytes(std::llround(Real(bytes) / seconds)), "/s");
}

std::string ChoiceSection(const std::vector<Choice>& choices) {
  Table table({Left("module"), Left("op"), Left("method"), Right("values"), Right("bytes"),
               Right("cost"), Right("MSPS")});
  const auto add = [&table](const Choice& choice, const std::string& method) {
    table.Add({ModuleLabel(choice.module), choice.op, method, absl::StrCat(choice.values),
               FormatBytes(choice.bytes), SecondsCell(choice.cost_seconds),
               MspsCell(choice.bytes, choice.cost_seconds)});
  };
  const auto add_sum = [&](const std::string& title, size_t first, Method method) {
    Choice sum{.module = title, .op = ""};
    for (size_t i = first; i < choices.size(); ++i) {
      if (choices[i].method != method) continue;
      sum.values += choices[i].values;
      sum.bytes += choices[i].bytes;
      sum.cost_seconds += choices[i].cost_seconds;
    }
    if (sum.values > 0) add(sum, Name(method));
  };
  for (size_t i = 0; i < std::min(choices.size(), kChoiceRows); ++i) {
    add(choices[i], Name(choices[i].method));
  }
  for (const Method method : {Method::kRecompute, Method::kSwap})
    add_sum("(others)", kChoiceRows, method);
  for (const Method method : {Method::kRecompute, Method::kSwap}) add_sum("(all)", 0, method);
  return table.empty() ? "\nNothing is evicted.\n" : Section("Evicted", table);
}

}  // namespace

std::string DeviceLabel(const Profile& profile) {
  std::string label = profile.device.name.empty() ? profile.device.type : profile.device.name;
  if (!profile.prediction) return label;
  const double ratio = profile.prediction->batch_ratio;
  return absl::StrCat(label, " (predicted",
                      ratio == 1 ? "" : absl::StrCat(" for ", ratio, "x the batch"), " from ",
                      profile.prediction->measured_on, ")");
}

std::string CaveatText(const Profile& profile) {
  std::string text;
  if (!profile.prediction) return text;
  for (const std::string& caveat : profile.prediction->caveats) {
    absl::StrAppend(&text, text.empty() ? "\n" : "", "Note: ", Printable(caveat), "\n");
  }
  return text;
}

std::string Headline(const Profile& profile) {
  std::string text = absl::StrCat(
      Printable(profile.model.name.empty() ? "A step" : profile.model.name), " on ",
      Printable(DeviceLabel(profile)), ": ", FormatSeconds(StepSeconds(profile)), " a step, ");
  if (HasMemory(profile.graph))
    absl::StrAppend(&text, FormatBytes(PeakBytes(profile)), " at the peak, ");
  return absl::StrCat(text, FormatCount(std::ssize(profile.graph.ops), "op"));
}

std::string ProfileText(const Profile& profile, std::optional<int64_t> budget_bytes) {
  const Graph& graph = profile.graph;
  const ModuleTree tree = RollUpFolded(graph);
  const bool has_memory = HasMemory(graph);
  std::string text = absl::StrCat(Headline(profile), "\n", CaveatText(profile),
                                  PhaseSection(profile), ModuleSection(tree));
  if (has_memory)
    absl::StrAppend(&text, PeakSection(graph), LargestSection(graph, tree), HolderSection(tree));
  absl::StrAppend(&text, RegionSection(graph), SlowestSection(graph));
  if (has_memory && budget_bytes) absl::StrAppend(&text, OverBudgetSection(graph, *budget_bytes));
  return text;
}

std::string PlanText(const Profile& profile, const Plan& plan) {
  Table table({Left(""), Right("unplanned"), Right("planned"), Right("change")});
  table.Add({"peak", FormatBytes(plan.unplanned_peak_bytes), FormatBytes(plan.peak_bytes),
             FormatChange(Real(plan.unplanned_peak_bytes), Real(plan.peak_bytes))});
  table.Add({"step time", FormatSeconds(plan.unplanned_step_seconds),
             FormatSeconds(plan.step_seconds),
             FormatChange(plan.unplanned_step_seconds, plan.step_seconds)});
  if (plan.lower_bound_seconds > 0) {
    table.Add({"lower bound", "", FormatSeconds(plan.lower_bound_seconds),
               FormatChange(plan.unplanned_step_seconds, plan.lower_bound_seconds)});
  }
  if (plan.host_bytes > 0) table.Add({"swap tier", "", FormatBytes(plan.host_bytes)});

  std::string text = absl::StrCat("Predicted for a budget of ", FormatBytes(plan.budget_bytes),
                                  " (strategy ", Name(plan.strategy), ")\n", table.Text());
  if (CheckPlanIsFor(profile, plan).ok())
    absl::StrAppend(&text, ChoiceSection(ListChoices(profile, plan)));
  return text;
}

}  // namespace lowtide::core
