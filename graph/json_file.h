// JSON files as editors and shells leave them.

#ifndef LOWTIDE_GRAPH_JSON_FILE_H_
#define LOWTIDE_GRAPH_JSON_FILE_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "graph/units.h"

namespace lowtide::core {

inline constexpr int64_t kMostJsonBytes = 256 * kMiB;
inline constexpr int kMostJsonDepth = 32;

// The file's text in UTF-8, whether it is stored so or in UTF-16, without a byte order mark.
// Refuses a file that is too large or nested too deeply to be parsed safely.
absl::StatusOr<std::string> ReadJsonText(const std::string& path,
                                         int64_t max_bytes = kMostJsonBytes);

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_JSON_FILE_H_
