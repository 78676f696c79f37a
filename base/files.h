// Reading and writing whole files.

#ifndef LOWTIDE_BASE_FILES_H_
#define LOWTIDE_BASE_FILES_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace lowtide::core {

// Refuses a file over `max_bytes` without reading it.
absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t max_bytes);

// Says whether `path` could be written, so that a long job can fail before it starts.
absl::Status CheckWritable(const std::string& path);

// Takes the next bytes of a file. It never fails, as LibTorch's writers abort the process if one of
// their last writes does: after an error it drops the rest, and ReplaceFile reports that error.
using Sink = std::function<void(std::string_view)>;

// `path` ends up with all that `write` gives to the sink, or stays as it was. Nothing is left
// beside it, also if a signal comes.
absl::Status ReplaceFile(const std::string& path,
                         const std::function<absl::Status(const Sink&)>& write);
absl::Status WriteFile(const std::string& path, std::string_view contents);

}  // namespace lowtide::core

#endif  // LOWTIDE_BASE_FILES_H_
