#include "report/regions.h"

#include <algorithm>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

constexpr size_t kRows = 20;

struct Run {
  const Op* first = nullptr;
  const Op* last = nullptr;
  int64_t calls = 0;
  int64_t saved_bytes = 0;  // By each call.
  bool reruns = false;
  double forward_seconds = 0;
  double backward_seconds = 0;
};

std::vector<Run> FindRuns(const Graph& graph) {
  std::map<OpId, const Op*> backward_ops;
  for (const Op& op : graph.ops) {
    if (op.name == kRegionBackward) backward_ops[op.forward_op] = &op;
  }
  std::vector<Run> runs;
  for (OpId id(0); id < graph.end(); ++id.index) {
    const Op& op = graph[id];
    if (op.name != kRegionForward) continue;
    const auto found = backward_ops.find(id);
    const Op backward = found == backward_ops.end() ? Op() : *found->second;
    int64_t saved_bytes = 0;
    for (const ValueId input : backward.inputs) {
      if (graph[input].saved) saved_bytes += graph[input].bytes;
    }
    if (runs.empty() || runs.back().first->source != op.source ||
        runs.back().saved_bytes != saved_bytes) {
      runs.push_back({.first = &op, .saved_bytes = saved_bytes});
    }
    Run& run = runs.back();
    run.last = &op;
    ++run.calls;
    run.reruns = std::ranges::any_of(op.outputs, [&](ValueId v) { return graph[v].recomputable; });
    run.forward_seconds += op.device_seconds;
    run.backward_seconds += backward.device_seconds;
  }
  return runs;
}

}  // namespace

std::string RegionSection(const Graph& graph) {
  const std::vector<Run> runs = FindRuns(graph);
  Table table({Left("module"), Right("calls"), Right("forward"), Right("backward"),
               Right("each saves"), Left("reruns"), Left("source")});
  for (size_t row = 0; row < std::min(runs.size(), kRows); ++row) {
    const Run& run = runs[row];
    std::string modules = run.first->module;
    if (run.last->module != modules) absl::StrAppend(&modules, " to ", run.last->module);
    table.Add({modules, absl::StrCat(run.calls), FormatSeconds(run.forward_seconds),
               FormatSeconds(run.backward_seconds),
               graph.values.empty() ? "" : FormatBytes(run.saved_bytes), run.reruns ? "yes" : "",
               run.first->source});
  }
  if (runs.size() > kRows) table.Add({absl::StrCat("and ", runs.size() - kRows, " more")});
  return Section("Compiled regions", table);
}

}  // namespace lowtide::core
