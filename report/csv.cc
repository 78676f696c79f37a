#include "report/csv.h"

#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "graph/names.h"
#include "report/choices.h"
#include "report/course.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

// Always quoted, since some spreadsheets split at semicolons. They also run a cell that looks like
// a formula, quoted or not, unless an apostrophe comes first.
std::string TextCell(const std::string& raw) {
  if (raw.empty()) return "";
  const std::string text = Printable(raw);
  const size_t first = text.find_first_not_of(' ');
  const bool is_formula = first != std::string::npos && first == text.find_first_of("=+-@");
  return absl::StrCat("\"", is_formula ? "'" : "", absl::StrReplaceAll(text, {{"\"", "\"\""}}),
                      "\"");
}

}  // namespace

absl::StatusOr<std::string> OpsCsv(const Profile& profile, const Plan* plan) {
  const Graph& graph = profile.graph;
  std::string csv =
      "index,op,phase,module,source,arguments,device_seconds,host_seconds,alone_seconds,"
      "cumulative_seconds,start_bytes,peak_bytes,end_bytes,saved_bytes";
  Course planned;
  if (plan != nullptr) {
    LOWTIDE_ASSIGN_OR_RETURN(planned, LayOut(profile, plan));
    csv += ",swapped_bytes,recomputed_bytes,planned_peak_bytes";
  }
  csv += "\r\n";

  const std::vector<double> cumulative = CumulativeSeconds(profile);
  const std::vector<Method> methods = Methods(graph, plan);
  for (size_t i = 0; i < graph.ops.size(); ++i) {
    const Op& op = graph.ops[i];
    int64_t saved = 0;
    int64_t swapped = 0;
    int64_t recomputed = 0;
    for (const ValueId id : op.outputs) {
      const Method method = methods[static_cast<size_t>(id.index)];
      if (graph[id].saved) saved += graph[id].bytes;
      if (method == Method::kSwap) swapped += graph[id].bytes;
      if (method == Method::kRecompute) recomputed += graph[id].bytes;
    }
    absl::StrAppendFormat(&csv, "%d,%s,%s,%s,%s,%s,%.9f,%.9f,%s,%.9f,%d,%d,%d,%d", i,
                          TextCell(op.name), Name(op.phase), TextCell(op.module),
                          TextCell(op.source), TextCell(ArgumentsText(op)), op.device_seconds,
                          op.host_seconds,
                          op.alone_seconds > 0 ? absl::StrFormat("%.9f", op.alone_seconds) : "",
                          cumulative[i], op.start_bytes, op.peak_bytes, op.end_bytes, saved);
    if (plan != nullptr) {
      const KindBytes& memory = planned.memory[i];
      absl::StrAppend(&csv, ",", swapped, ",", recomputed, ",",
                      std::accumulate(memory.begin(), memory.end(), int64_t{0}));
    }
    csv += "\r\n";
  }
  return csv;
}

}  // namespace lowtide::core
