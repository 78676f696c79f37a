#include "profiler/op_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "graph/files.h"
#include "graph/status.h"
#include "graph/units.h"

namespace lowtide::core {
namespace {

using Json = nlohmann::json;

constexpr int kFormatVersion = 1;
constexpr int64_t kMaxFileBytes = 256 * kMiB;
constexpr std::array kKeyFields = {
    std::pair{"op", &OpKey::op},
    std::pair{"arguments", &OpKey::arguments},
    std::pair{"settings", &OpKey::settings},
    std::pair{"device", &OpKey::device},
    std::pair{"torch_version", &OpKey::torch_version},
};

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::optional<std::pair<OpKey, double>> ParseLine(absl::string_view line) {
  Json json = Json::parse(line.begin(), line.end(), nullptr, /*allow_exceptions=*/false);
  if (!json.is_object() || json["format_version"] != kFormatVersion) return std::nullopt;
  if (!json["seconds"].is_number() || json["seconds"] < 0) return std::nullopt;
  OpKey key;
  for (const auto& [name, field] : kKeyFields) {
    if (!json[name].is_string()) return std::nullopt;
    key.*field = json[name].get<std::string>();
  }
  return std::pair(std::move(key), json["seconds"].get<double>());
}

std::string FormatLine(const OpKey& key, double seconds) {
  Json json = {{"format_version", kFormatVersion}, {"seconds", seconds}};
  for (const auto& [name, field] : kKeyFields) json[name] = key.*field;
  // The newline comes first, to end any line that a killed writer left unfinished.
  return "\n" + json.dump(-1, ' ', false, Json::error_handler_t::replace);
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
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    if (auto parsed = ParseLine(line)) entries_[std::move(parsed->first)].seconds = parsed->second;
  }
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
  if (status_.ok()) status_ = Append(path_, FormatLine(key, seconds));
  return seconds;
}

}  // namespace lowtide::core
