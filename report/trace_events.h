// The events of a torch.profiler trace that say something about ops.

#ifndef LOWTIDE_REPORT_TRACE_EVENTS_H_
#define LOWTIDE_REPORT_TRACE_EVENTS_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/tensor_type.h"

namespace lowtide::core {

struct TraceEvent {
  enum class Role : uint8_t {
    kOp,        // A call through the dispatcher, at any level.
    kNode,      // Autograd running a node.
    kFunction,  // Any other function that PyTorch records, such as a custom autograd function.
    kModule,    // Only with with_stack=True.
    kOptimizer,
    kStep,
    kKernel,  // Or a copy or fill on the device.
  };
  Role role = Role::kOp;
  std::string name;
  std::vector<TensorType> arguments;  // Only with record_shapes=True.
  int64_t thread = 0;
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  int64_t link = -1;      // Shared by a kernel and the call that launched it.
  int64_t sequence = -1;  // Autograd's, shared by a forward op and its node.
};

struct TraceEvents {
  std::vector<TraceEvent> events;
  std::string gpu_name;
};

// Takes memory for the events kept, not for the whole document.
absl::StatusOr<TraceEvents> ParseTraceEvents(std::string_view json);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_TRACE_EVENTS_H_
