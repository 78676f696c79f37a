#include "graph/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "graph/status.h"
#include "graph/units.h"

namespace lowtide::core {
namespace {

namespace fs = std::filesystem;

std::string LastError() { return std::generic_category().message(errno); }

absl::Status CannotRead(const std::string& path, const std::string& reason) {
  return absl::InvalidArgumentError(absl::StrCat("Cannot read ", path, ": ", reason, "."));
}

absl::Status Unwritable(const std::string& path, const std::string& reason) {
  return absl::InvalidArgumentError(absl::StrCat("Cannot write ", path, ": ", reason, "."));
}

absl::Status WriteFailed(const std::string& path) {
  return absl::UnavailableError(absl::StrCat("Writing ", path, " failed: ", LastError(), "."));
}

// A pipe or a device, such as /dev/stdout: it can be written to but not replaced.
bool IsStream(const std::string& path) {
  std::error_code error;
  return fs::is_other(fs::status(path, error));
}

// The file itself, so that replacing it leaves a symbolic link to it in place.
fs::path Resolved(const std::string& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? fs::path(path) : resolved;
}

bool Flush(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const absl::Cleanup closer = [file] { close(file); };
  return fsync(file) == 0 || errno == EINVAL;  // Some file systems have nothing to flush.
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t max_bytes) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) {
    if (errno != ENOENT) return CannotRead(path, LastError());
    return absl::NotFoundError(absl::StrCat("There is no file ", path, ". Check the path."));
  }
  const absl::Cleanup closer = [file] { close(file); };
  std::error_code error;
  if (fs::is_directory(path, error)) return CannotRead(path, "it is a folder, not a file");

  const auto too_large = [&] {
    return CannotRead(path, absl::StrCat("it is over the limit of ", FormatBytes(max_bytes)));
  };
  std::string contents;
  if (const uintmax_t size = fs::file_size(path, error); !error) {
    if (std::cmp_greater(size, max_bytes)) return too_large();
    contents.reserve(size);
  }
  std::array<char, 64 * kKiB> chunk{};
  while (const ssize_t count = read(file, chunk.data(), chunk.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return CannotRead(path, LastError());
    if (std::ssize(contents) + count > max_bytes) return too_large();
    contents.append(chunk.data(), static_cast<size_t>(count));
  }
  return contents;
}

absl::Status CheckWritable(const std::string& path) {
  if (path.empty()) return absl::InvalidArgumentError("The name of the file to write is empty.");
  std::error_code error;
  if (path.ends_with('/') || fs::is_directory(path, error)) {
    return Unwritable(path, "it is a folder. Name a file in it");
  }
  if (access(path.c_str(), W_OK) != 0 && errno != ENOENT) return Unwritable(path, LastError());
  if (IsStream(path)) return absl::OkStatus();
  const fs::path folder = Resolved(path).parent_path();
  if (!fs::is_directory(folder, error)) {
    return Unwritable(path, absl::StrCat("there is no folder ", folder.string()));
  }
  if (access(folder.c_str(), W_OK | X_OK) != 0) return Unwritable(path, LastError());
  return absl::OkStatus();
}

absl::Status ReplaceFile(const std::string& path,
                         const std::function<absl::Status(const std::string&)>& write) {
  LOWTIDE_RETURN_IF_ERROR(CheckWritable(path));
  if (IsStream(path)) return write(path);

  static std::atomic<int64_t> serial = 0;
  const fs::path target = Resolved(path);
  const fs::path temporary =
      target.parent_path() / absl::StrCat("lowtide-", getpid(), "-", serial++, ".part");
  const absl::Cleanup remover = [&temporary] { unlink(temporary.c_str()); };
  LOWTIDE_RETURN_IF_ERROR(write(temporary.string()));
  if (!Flush(temporary)) return WriteFailed(path);

  std::error_code error;
  if (const fs::file_status old = fs::status(target, error); !error) {
    fs::permissions(temporary, old.permissions(), error);
  }
  if (rename(temporary.c_str(), target.c_str()) != 0) return WriteFailed(path);
  return absl::OkStatus();
}

absl::Status WriteFile(const std::string& path, std::string_view contents) {
  return ReplaceFile(path, [&](const std::string& temporary) {
    const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (file < 0) return WriteFailed(path);
    const absl::Cleanup closer = [file] { close(file); };
    while (!contents.empty()) {
      const ssize_t count = write(file, contents.data(), contents.size());
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return WriteFailed(path);
      contents.remove_prefix(static_cast<size_t>(count));
    }
    return absl::OkStatus();
  });
}

}  // namespace lowtide::core
