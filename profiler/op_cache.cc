#include "profiler/op_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/status.h"
#include "base/units.h"

namespace lowtide::core {
namespace {

constexpr int64_t kMaxFileBytes = 256 * kMiB;

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::Status Append(const std::string& path, const std::string& text) {
  std::error_code ignored;  // Opening the file says the same.
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  const absl::Cleanup closer = [file] {
    if (file >= 0) close(file);
  };
  // Appending is atomic on a local disk; the lock is for network file systems.
  if (file >= 0) flock(file, LOCK_EX);
  errno = file < 0 ? errno : ENOSPC;  // What a short write means, since it sets no error.
  if (file >= 0 && write(file, text.data(), text.size()) == std::ssize(text))
    return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("Cannot write the op cache ", path, ": ",
                                             std::generic_category().message(errno),
                                             ". Set LOWTIDE_CACHE_DIR to another folder."));
}

}  // namespace

std::string OpCache::DefaultPath() {
  std::filesystem::path folder = Environment("LOWTIDE_CACHE_DIR");
  if (folder.empty()) {
    folder = Environment("XDG_CACHE_HOME");
    if (folder.empty()) folder = std::filesystem::path(Environment("HOME")) / ".cache";
    folder /= "lowtide";
  }
  return folder / "ops.jsonl";
}

OpCache::OpCache(std::string path) : path_(std::move(path)) {
  if (const absl::Status loaded = Load(); !loaded.ok() && !absl::IsNotFound(loaded)) {
    status_ = absl::UnavailableError(absl::StrCat(
        loaded.message(), " Delete this op cache, or set LOWTIDE_CACHE_DIR to another folder."));
  }
}

absl::Status OpCache::Load() {
  LOWTIDE_ASSIGN_OR_RETURN(const std::string text, ReadFile(path_, kMaxFileBytes));
  for (auto& [key, seconds] : ParseOpTimes(text)) entries_[std::move(key)].seconds = seconds;
  return absl::OkStatus();
}

double OpCache::Seconds(const OpKey& key, const std::function<double()>& measure) {
  if (const auto found = entries_.find(key); found != entries_.end()) {
    if (!std::exchange(found->second.asked, true)) ++stats_.hits;
    return found->second.seconds;
  }
  const double seconds = measure();
  ++stats_.misses;
  entries_[key] = {.seconds = seconds, .asked = true};
  if (status_.ok()) status_ = Append(path_, FormatOpTime(key, seconds));
  return seconds;
}

}  // namespace lowtide::core
