#include "report/trace_events.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/json.h"

namespace lowtide::core {
namespace {

using Role = TraceEvent::Role;

constexpr std::string_view kModulePrefix = "nn.Module: ";
// Older traces count from 1970. The sum of two such times still fits an int64_t of nanoseconds.
constexpr double kMaxMicroseconds = 4e15;

std::optional<Role> RoleOf(const std::string& category, const std::string& name) {
  if (category == "kernel" || category == "gpu_memcpy" || category == "gpu_memset")
    return Role::kKernel;
  if (category == "python_function" && name.starts_with(kModulePrefix)) return Role::kModule;
  if (category != "cpu_op" && category != "user_annotation") return std::nullopt;
  if (name.starts_with("ProfilerStep#")) return Role::kStep;
  if (name.starts_with("Optimizer.step#")) return Role::kOptimizer;
  if (category != "cpu_op") return std::nullopt;
  if (name.starts_with("autograd::engine::evaluate_function")) return Role::kNode;
  return std::ranges::count(name, ':') == 2 && name.find(' ') == std::string::npos
             ? Role::kOp
             : Role::kFunction;
}

std::vector<TensorType> Arguments(const Json& args) {
  const Json types = args.value("Input type", Json::array());
  const Json shapes = args.value("Input Dims", Json::array());
  std::vector<TensorType> tensors;
  for (size_t i = 0; i < std::min(types.size(), shapes.size()); ++i) {
    const auto type = types[i].get<std::string>();
    if (type.empty() || type.starts_with("Scalar") || type.ends_with("List")) continue;
    tensors.push_back({ParseDtype(type), shapes[i].get<std::vector<int64_t>>()});
  }
  return tensors;
}

int64_t ReadNanoseconds(const Json& microseconds) {
  const auto number = microseconds.get<double>();
  if (!(number >= 0 && number <= kMaxMicroseconds))
    throw std::out_of_range("a time is out of range");
  // In two parts, because a double cannot hold such a time in nanoseconds.
  const double whole = std::floor(number);
  return (std::llround(whole) * 1000) + std::llround((number - whole) * 1000);
}

std::optional<TraceEvent> ToEvent(const Json& json) {
  if (json.value("ph", "") != "X") return std::nullopt;
  TraceEvent event;
  event.name = json.value("name", "");
  const std::optional<Role> role = RoleOf(json.value("cat", ""), event.name);
  if (!role) return std::nullopt;
  event.role = *role;
  if (event.role == Role::kModule) event.name.erase(0, kModulePrefix.size());
  if (json.at("tid").is_number_integer()) event.thread = json.at("tid").get<int64_t>();
  event.start_ns = ReadNanoseconds(json.at("ts"));
  // A call that was still running when the profiler stopped can have a negative duration.
  event.end_ns = event.start_ns + (json.at("dur") < 0 ? 0 : ReadNanoseconds(json.at("dur")));
  if (const auto args = json.find("args"); args != json.end()) {
    event.link = args->value("External id", int64_t{-1});
    event.sequence = args->value("Sequence number", int64_t{-1});
    if (event.role == Role::kOp) event.arguments = Arguments(*args);
  }
  return event;
}

}  // namespace

absl::StatusOr<TraceEvents> ParseTraceEvents(std::string_view json) {
  TraceEvents trace;
  std::string section;
  // Returns whether the parser is to keep what it has just read.
  const auto visit = [&](int depth, Json::parse_event_t what, Json& parsed) {
    if (depth > kMostJsonDepth)
      throw std::out_of_range(absl::StrCat("it nests deeper than ", kMostJsonDepth, " levels"));
    if (depth == 1 && what == Json::parse_event_t::key) section = parsed.get<std::string>();
    if (depth != 2) return true;
    if (what == Json::parse_event_t::object_end && section == "traceEvents") {
      if (std::optional<TraceEvent> event = ToEvent(parsed))
        trace.events.push_back(*std::move(event));
    } else if (what == Json::parse_event_t::object_end && section == "deviceProperties" &&
               trace.gpu_name.empty()) {
      trace.gpu_name = parsed.value("name", "");
    }
    return what == Json::parse_event_t::object_start;
  };
  try {
    const Json rest = Json::parse(json.begin(), json.end(), visit);
  } catch (const Json::parse_error& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("it is damaged or cut short at byte ", error.byte));
  } catch (const Json::exception&) {
    return absl::InvalidArgumentError("an event has a missing or mistyped field");
  } catch (const std::out_of_range& error) {
    return absl::InvalidArgumentError(error.what());
  }
  return trace;
}

}  // namespace lowtide::core
