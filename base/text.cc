#include "base/text.h"

#include <iconv.h>
#include <zlib.h>

#include <array>
#include <memory>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/status.h"

namespace lowtide::core {
namespace {

absl::StatusOr<std::string> Gunzip(const std::string& path, int64_t max_bytes) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  std::string text;
  std::array<char, 64 * kKiB> block{};
  while (std::ssize(text) <= max_bytes) {
    const int count = gzread(file.get(), block.data(), block.size());
    int error = Z_ERRNO;
    gzerror(file.get(), &error);
    if (error != Z_OK) return absl::InvalidArgumentError(path + " is a damaged gzip file.");
    if (count == 0) return text;
    text.append(block.data(), count);
  }
  return absl::InvalidArgumentError(
      absl::StrCat(path, " unpacks to more than the limit of ", FormatBytes(max_bytes), "."));
}

// What is not UTF-16 after all stays as it is, for its reader to refuse.
std::string FromUtf16(std::string bytes) {
  const bool big_endian = bytes[0] == '\0' || bytes[0] == '\xFE';
  iconv_t converter = iconv_open("UTF-8", big_endian ? "UTF-16BE" : "UTF-16LE");
  std::string text(bytes.size() / 2 * 3, '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return unread == 0 ? text : bytes;
}

}  // namespace

absl::StatusOr<std::string> ReadText(const std::string& path, int64_t max_bytes) {
  LOWTIDE_ASSIGN_OR_RETURN(std::string text, ReadFile(path, max_bytes));
  if (text.starts_with("\x1F\x8B")) {
    LOWTIDE_ASSIGN_OR_RETURN(text, Gunzip(path, max_bytes));
  }
  if (text.find('\0') < 2 || text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text = FromUtf16(std::move(text));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

}  // namespace lowtide::core
