#include "report/trace.h"

#include <array>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/status.h"
#include "graph/names.h"
#include "report/course.h"
#include "report/times.h"

namespace lowtide::core {
namespace {

enum class Track : uint8_t { kPhases, kCompute, kCopyOut, kCopyIn };
constexpr std::array kTrackNames = {"phases", "compute", "copy out", "copy in"};

// Appends one step's events to a JSON array, one a line.
class Process {
 public:
  Process(int id, const Graph& graph, std::string& events)
      : id_(id), graph_(graph), events_(events) {}

  void Write(const std::string& name, const Course& course) {
    Add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", name}}}});
    for (size_t track = 0; track < kTrackNames.size(); ++track) {
      Add({{"ph", "M"},
           {"name", "thread_name"},
           {"tid", ThreadId(track)},
           {"args", {{"name", kTrackNames[track]}}}});
    }
    for (const PhaseRun& run : course.phases) {
      AddSlice(Track::kPhases, run.start_seconds, run.end_seconds,
               {{"name", Name(run.phase)}, {"cat", "phase"}});
    }
    for (const Timeline::Slice& slice : course.slices) AddWork(slice);
    AddMemory(course);
  }

 private:
  // Unique over processes, as a system's are.
  size_t ThreadId(size_t track) const { return (static_cast<size_t>(id_) * 10) + track; }

  void Add(Json event) {
    event["pid"] = id_;
    absl::StrAppend(&events_, events_.empty() ? "" : ",\n",
                    event.dump(-1, ' ', false, Json::error_handler_t::replace));
  }

  void AddSlice(Track track, double start_seconds, double end_seconds, Json event) {
    event["ph"] = "X";
    event["tid"] = ThreadId(static_cast<size_t>(track));
    event["ts"] = Nanoseconds(start_seconds) / 1e3;
    event["dur"] = (Nanoseconds(end_seconds) - Nanoseconds(start_seconds)) / 1e3;
    Add(std::move(event));
  }

  void AddWork(const Timeline::Slice& slice) {
    using Work = Timeline::Work;
    Track track = Track::kCompute;
    Json event;
    if (slice.work == Work::kOp || slice.work == Work::kRerun) {
      const Op& op = graph_[slice.op];
      const bool rerun = slice.work == Work::kRerun;
      event = {{"name", rerun ? "recompute " + op.name : op.name},
               {"cat", rerun ? "recompute" : Name(op.phase)},
               {"args",
                {{"op", slice.op.index},
                 {"module", op.module},
                 {"source", op.source},
                 {"arguments", ArgumentsText(op)}}}};
    } else {
      const Value& value = graph_[slice.value];
      const bool out = slice.work == Work::kCopyOut;
      track = out ? Track::kCopyOut : Track::kCopyIn;
      event = {
          {"name", absl::StrCat(out ? "offload " : "prefetch ",
                                value.producer ? graph_[value.producer].name : Name(value.kind))},
          {"cat", "swap"},
          {"args",
           {{"value", slice.value.index},
            {"bytes", value.bytes},
            {"module", value.producer ? graph_[value.producer].module : ""}}}};
    }
    AddSlice(track, slice.start_seconds, slice.end_seconds, std::move(event));
  }

  void AddMemory(const Course& course) {
    for (size_t op = 0; op < course.memory.size(); ++op) {
      const KindBytes& memory = course.memory[op];
      if (op > 0 && memory == course.memory[op - 1]) continue;
      const double time = Nanoseconds(course.moment_seconds[op]) / 1e3;
      Json kinds;
      for (size_t kind = 0; kind < memory.size(); ++kind) kinds[KindName(kind)] = memory[kind];
      const int64_t total = std::accumulate(memory.begin(), memory.end(), int64_t{0});
      Add({{"ph", "C"}, {"name", "memory"}, {"ts", time}, {"args", {{"bytes", total}}}});
      Add({{"ph", "C"}, {"name", "memory by kind"}, {"ts", time}, {"args", std::move(kinds)}});
    }
  }

  int id_;
  const Graph& graph_;
  std::string& events_;
};

}  // namespace

absl::StatusOr<std::string> ChromeTrace(const Profile& profile, const Plan* plan) {
  std::string events;
  LOWTIDE_ASSIGN_OR_RETURN(const Course measured, LayOut(profile, nullptr));
  Process(1, profile.graph, events).Write("measured", measured);
  if (plan != nullptr) {
    LOWTIDE_ASSIGN_OR_RETURN(const Course planned, LayOut(profile, plan));
    Process(2, profile.graph, events).Write("planned", planned);
  }
  return absl::StrCat("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n", events, "\n]}\n");
}

}  // namespace lowtide::core
