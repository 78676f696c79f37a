// JSON, by nlohmann's library.

#ifndef LOWTIDE_BASE_JSON_H_
#define LOWTIDE_BASE_JSON_H_

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "base/text.h"

namespace lowtide::core {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;  // For writing: a lookup in it takes linear time.

inline constexpr int kMostJsonDepth = 32;

// ReadText, for a file that is not nested too deeply to be parsed safely.
absl::StatusOr<std::string> ReadJsonText(const std::string& path,
                                         int64_t max_bytes = kMostTextBytes);

// On one line. A user's name may not be UTF-8: its invalid bytes become U+FFFD.
std::string Dump(const auto& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace lowtide::core

#endif  // LOWTIDE_BASE_JSON_H_
