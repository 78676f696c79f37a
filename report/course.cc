#include "report/course.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace lowtide::core {

absl::StatusOr<Course> LayOut(const Profile& profile, const Plan* plan) {
  const Graph& graph = profile.graph;
  Course course;
  if (plan == nullptr) {
    const std::vector<double> done = CumulativeSeconds(profile);
    for (size_t i = 0; i < done.size(); ++i) {
      const double start = std::max(i > 0 ? done[i - 1] : 0, done[i] - graph.ops[i].device_seconds);
      course.slices.push_back({.op = OpId(static_cast<int64_t>(i)),
                               .value = {},
                               .start_seconds = start,
                               .end_seconds = done[i]});
    }
    if (HasMemory(graph)) course.memory = MemoryByKind(graph);
  } else {
    Timeline timeline;
    LOWTIDE_RETURN_IF_ERROR(Simulate(profile, plan->actions, &timeline).status());
    course.slices = std::move(timeline.slices);
    course.memory = MemoryByKind(graph, plan->actions, timeline.peak_bytes);
  }

  course.moment_seconds.assign(graph.ops.size() + 1, 0);
  for (const Timeline::Slice& slice : course.slices) {
    if (slice.work != Timeline::Work::kOp) continue;
    course.moment_seconds[static_cast<size_t>(slice.op.index) + 1] = slice.end_seconds;
  }
  for (size_t i = 0; i < graph.ops.size(); ++i) {
    if (course.phases.empty() || course.phases.back().phase != graph.ops[i].phase) {
      course.phases.push_back(
          {.phase = graph.ops[i].phase, .start_seconds = course.moment_seconds[i]});
    }
    course.phases.back().end_seconds = course.moment_seconds[i + 1];
  }
  return course;
}

}  // namespace lowtide::core
