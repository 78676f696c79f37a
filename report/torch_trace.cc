#include "report/torch_trace.h"

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/status.h"
#include "base/units.h"
#include "graph/format.h"
#include "report/modules.h"
#include "report/text.h"
#include "report/trace_events.h"

namespace lowtide::core {
namespace {

using Role = TraceEvent::Role;

constexpr int64_t kMaxTraceBytes = 2 * kGiB;

// A host event in its thread's call tree.
struct Call {
  const TraceEvent* event = nullptr;
  Call* parent = nullptr;
  // Whether autograd saw an op inside it, as it does addmm inside linear.
  bool composite = false;
  Call* op = nullptr;  // The op that it is or is part of.
  Phase phase = Phase::kForward;
  const Call* module = nullptr;  // The innermost around it.
  int64_t node_sequence = -1;
  int64_t kernel_ns = 0;
};

std::vector<Call> NestCalls(const std::vector<TraceEvent>& events) {
  std::vector<Call> calls;
  for (const TraceEvent& event : events) {
    if (event.role != Role::kKernel && event.role != Role::kStep)
      calls.push_back({.event = &event});
  }
  std::ranges::stable_sort(calls, {}, [](const Call& call) {
    return std::tuple(call.event->thread, call.event->start_ns, -call.event->end_ns);
  });
  Call* open = nullptr;
  for (Call& call : calls) {
    while (open != nullptr && (open->event->thread != call.event->thread ||
                               open->event->end_ns <= call.event->start_ns)) {
      open = open->parent;
    }
    call.parent = std::exchange(open, &call);
  }
  for (size_t i = calls.size(); i-- > 0;) {
    const Call& call = calls[i];
    const bool seen = call.event->role == Role::kOp && call.event->sequence >= 0;
    if (call.parent != nullptr && (seen || call.composite)) call.parent->composite = true;
  }
  return calls;
}

// Hands down to each call what the calls around it say.
void Inherit(std::vector<Call>& calls) {
  for (Call& call : calls) {
    if (const Call* parent = call.parent) {
      call.op = parent->op;
      call.phase = parent->phase;
      call.module = parent->event->role == Role::kModule ? parent : parent->module;
      call.node_sequence = parent->node_sequence;
    }
    const Role role = call.event->role;
    if (role == Role::kOp && call.op == nullptr && !call.composite) call.op = &call;
    if (role == Role::kOptimizer) call.phase = Phase::kOptimizer;
    if (role == Role::kNode) {
      call.phase = Phase::kBackward;
      call.node_sequence = call.event->sequence;
    }
  }
}

// Charges each kernel to the op that launched it; one launched outside any op makes its caller an
// op. Returns whether there were any.
bool ChargeKernels(const std::vector<TraceEvent>& events, std::vector<Call>& calls) {
  absl::flat_hash_map<int64_t, Call*> launchers;
  for (Call& call : calls) {
    if (call.event->link >= 0) launchers[call.event->link] = &call;
  }
  bool any = false;
  for (const TraceEvent& event : events) {
    const auto launcher = launchers.find(event.link);
    if (event.role != Role::kKernel || launcher == launchers.end()) continue;
    Call& call = *launcher->second;
    if (call.op == nullptr) call.op = &call;
    call.op->kernel_ns += event.end_ns - event.start_ns;
    any = true;
  }
  return any;
}

// Narrows `ops`, which are in order, to the marked step that has the most.
void KeepFullestStep(const std::vector<TraceEvent>& events, std::vector<const Call*>& ops) {
  const auto at = [&ops](int64_t time_ns) {
    return std::ranges::lower_bound(ops, time_ns, {},
                                    [](const Call* op) { return op->event->start_ns; });
  };
  auto begin = ops.begin();
  auto end = ops.begin();
  for (const TraceEvent& step : events) {
    if (step.role != Role::kStep || at(step.end_ns) - at(step.start_ns) < end - begin) continue;
    begin = at(step.start_ns);
    end = at(step.end_ns);
  }
  if (begin != end) ops = std::vector(begin, end);
}

std::string ModulePath(const Call& call) {
  std::string path;
  int depth = 0;
  for (const Call* module = call.module; module != nullptr && depth < kMaxModuleDepth;
       module = module->module, ++depth) {
    path = absl::StrCat(module->event->name, path.empty() ? "" : ".", path);
  }
  return path;
}

Graph ToGraph(const std::vector<const Call*>& calls, bool on_gpu) {
  const auto seconds = [](int64_t ns) {
    return static_cast<double>(std::max<int64_t>(ns, 0)) / 1e9;
  };
  Graph graph;
  absl::flat_hash_map<int64_t, OpId> forward_ops;
  int64_t host_ns = calls[0]->event->start_ns;
  for (const Call* call : calls) {
    const TraceEvent& event = *call->event;
    Op op;
    op.name = event.name;
    op.phase = call->phase;
    op.module = ModulePath(*call);
    op.arguments = event.arguments;
    op.device_seconds = seconds(on_gpu ? call->kernel_ns : event.end_ns - event.start_ns);
    op.host_seconds = seconds(event.start_ns - host_ns);
    host_ns = on_gpu ? event.start_ns : event.end_ns;
    // Ops that make no node carry the number of the next one, so the last to carry it is its maker.
    if (op.phase == Phase::kForward && event.sequence >= 0)
      forward_ops[event.sequence] = graph.end();
    if (const auto forward = forward_ops.find(call->node_sequence); forward != forward_ops.end()) {
      op.forward_op = forward->second;
      op.module = graph[op.forward_op].module;
    }
    graph.ops.push_back(std::move(op));
  }
  return graph;
}

bool IsTrace(std::string_view text) {
  constexpr std::string_view kKey = "\"traceEvents\"";
  const size_t key = text.find(kKey);
  if (key == std::string_view::npos) return false;
  const size_t next = text.find_first_not_of(" \t\r\n", key + kKey.size());
  return next != std::string_view::npos && text[next] == ':';
}

}  // namespace

absl::StatusOr<Profile> ParseTorchTrace(std::string_view json) {
  LOWTIDE_ASSIGN_OR_RETURN(const TraceEvents trace, ParseTraceEvents(json));
  std::vector<Call> calls = NestCalls(trace.events);
  Inherit(calls);
  const bool on_gpu = ChargeKernels(trace.events, calls);
  std::vector<const Call*> ops;
  for (const Call& call : calls) {
    if (call.op == &call && (!on_gpu || call.kernel_ns > 0)) ops.push_back(&call);
  }
  if (ops.empty()) return absl::InvalidArgumentError("it records no PyTorch ops");
  std::ranges::stable_sort(ops, {}, [](const Call* op) { return op->event->start_ns; });
  KeepFullestStep(trace.events, ops);

  Profile profile;
  profile.mode = ProfileMode::kTime;
  profile.device.type = on_gpu ? "cuda" : "cpu";
  if (on_gpu) profile.device.name = trace.gpu_name;
  profile.graph = ToGraph(ops, on_gpu);
  return profile;
}

absl::StatusOr<Profile> LoadProfileOrTrace(const std::string& path) {
  // A pipe could not be read a second time.
  if (std::error_code error; !std::filesystem::is_regular_file(path, error))
    return LoadProfile(path);
  const absl::StatusOr<std::string> text = ReadJsonText(path, kMaxTraceBytes);
  LOWTIDE_RETURN_IF_ERROR(text.status());
  if (!IsTrace(*text)) return LoadProfile(path);
  absl::StatusOr<Profile> profile = ParseTorchTrace(*text);
  if (!profile.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        Printable(path), " cannot be read as a torch.profiler trace: ", profile.status().message(),
        ". Profile with ProfilerActivity.CPU among the activities, and call export_chrome_trace."));
  }
  profile->model.name = std::filesystem::path(path).stem().string();
  return profile;
}

}  // namespace lowtide::core
