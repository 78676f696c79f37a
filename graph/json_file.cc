#include "graph/json_file.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "graph/files.h"
#include "graph/status.h"

namespace lowtide::core {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

void AppendUtf8(uint32_t code, std::string& text) {
  if (code < 0x80) {
    text.push_back(static_cast<char>(code));
    return;
  }
  const uint32_t more = 1U + (code >= 0x800 ? 1U : 0U) + (code >= 0x10000 ? 1U : 0U);
  text.push_back(static_cast<char>((0xFF80U >> more) | (code >> (6 * more))));
  for (uint32_t i = more; i-- > 0;) {
    text.push_back(static_cast<char>(0x80U | ((code >> (6 * i)) & 0x3FU)));
  }
}

std::string FromUtf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) {
    const uint32_t first = static_cast<uint8_t>(bytes[at]);
    const uint32_t second = static_cast<uint8_t>(bytes[at + 1]);
    return big_endian ? (first << 8U) | second : (second << 8U) | first;
  };
  std::string text;
  text.reserve(bytes.size() / 2);
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if ((code & 0xFC00U) == 0xD800 && at + 3 < bytes.size() && (unit(at + 2) & 0xFC00U) == 0xDC00) {
      at += 2;
      code = 0x10000 + ((code & 0x3FFU) << 10U) + (unit(at) & 0x3FFU);
    }
    AppendUtf8(code, text);
  }
  return text;
}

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
  LOWTIDE_ASSIGN_OR_RETURN(std::string text, ReadFile(path, max_bytes));
  // JSON starts with an ASCII character, so a zero byte shows UTF-16 even without a mark.
  if (text.size() >= 2) {
    const bool big_endian = text.starts_with("\xFE\xFF") || text[0] == 0;
    if (big_endian || text.starts_with("\xFF\xFE") || text[1] == 0) {
      text = FromUtf16(text, big_endian);
    }
  }
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  const size_t start = text.find_first_not_of(" \t\r\n");
  if (start != std::string::npos && (text[start] == '{' || text[start] == '[') && IsTooDeep(text)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Cannot read ", path, ": it is nested deeper than the limit of ", kMostJsonDepth, "."));
  }
  return text;
}

}  // namespace lowtide::core
