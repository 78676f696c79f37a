// Text files as editors, shells and spreadsheets leave them.

#ifndef LOWTIDE_BASE_TEXT_H_
#define LOWTIDE_BASE_TEXT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "base/units.h"

namespace lowtide::core {

inline constexpr int64_t kMostTextBytes = 256 * kMiB;

// In UTF-8 without a byte order mark, from a file in UTF-8 or UTF-16, which may be gzipped.
absl::StatusOr<std::string> ReadText(const std::string& path, int64_t max_bytes = kMostTextBytes);

}  // namespace lowtide::core

#endif  // LOWTIDE_BASE_TEXT_H_
