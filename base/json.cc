#include "base/json.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace lowtide::core {
namespace {

bool IsTooDeep(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size() && depth <= kMostJsonDepth; ++at) {
    const char letter = text[at];
    if (letter == '"') {
      quoted = !quoted;
    } else if (quoted) {
      if (letter == '\\') ++at;
    } else if (letter == '[' || letter == '{') {
      ++depth;
    } else if ((letter == ']' || letter == '}') && --depth <= 0) {
      break;  // A parser stops here too.
    }
  }
  return depth > kMostJsonDepth;
}

}  // namespace

absl::StatusOr<std::string> ReadJsonText(const std::string& path, int64_t max_bytes) {
  LOWTIDE_ASSIGN_OR_RETURN(std::string text, ReadText(path, max_bytes));
  const size_t start = text.find_first_not_of(" \t\r\n");
  if (start != std::string::npos && (text[start] == '{' || text[start] == '[') && IsTooDeep(text)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Cannot read ", path, ": it is nested deeper than the limit of ", kMostJsonDepth, "."));
  }
  return text;
}

}  // namespace lowtide::core
