// Per-op times from the Chrome trace that torch.profiler exports.

#ifndef LOWTIDE_REPORT_TORCH_TRACE_H_
#define LOWTIDE_REPORT_TORCH_TRACE_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "graph/profile.h"

namespace lowtide::core {

// A time-mode profile. If the trace has GPU events, an op's time is that of its kernels. If it
// marks steps, the one with the most ops is taken.
absl::StatusOr<Profile> ParseTorchTrace(std::string_view json);

// Reads a file that is either, by its contents.
absl::StatusOr<Profile> LoadProfileOrTrace(const std::string& path);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_TORCH_TRACE_H_
