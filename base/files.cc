#include "base/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/signals.h"
#include "base/status.h"
#include "base/units.h"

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
  return absl::UnavailableError(absl::StrCat("Writing ", path, " failed: ", LastError(),
                                             ". Make room for it, or write it elsewhere."));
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

// Writes to `file`, which is to become `path`, until the bytes are on the disk.
absl::Status Fill(int file, const std::string& path,
                  const std::function<absl::Status(const Sink&)>& produce) {
  absl::Status written;
  LOWTIDE_RETURN_IF_ERROR(produce([&](std::string_view bytes) {
    while (written.ok() && !bytes.empty()) {
      const ssize_t count = write(file, bytes.data(), bytes.size());
      if (count >= 0) bytes.remove_prefix(static_cast<size_t>(count));
      if (count < 0 && errno != EINTR) written = WriteFailed(path);
    }
  }));
  // Pipes and some file systems have nothing to flush.
  return !written.ok() || fsync(file) == 0 || errno == EINVAL ? written : WriteFailed(path);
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
                         const std::function<absl::Status(const Sink&)>& write) {
  LOWTIDE_RETURN_IF_ERROR(CheckWritable(path));
  constexpr int kWriting = O_WRONLY | O_CLOEXEC;
  int file = -1;
  const absl::Cleanup closer = [&file] {
    if (file >= 0) close(file);
  };
  if (IsStream(path)) {
    file = open(path.c_str(), kWriting);
    return file < 0 ? WriteFailed(path) : Fill(file, path, write);
  }

  static std::atomic<int64_t> serial = 0;
  const fs::path target = Resolved(path);
  const fs::path temporary =
      target.parent_path() / absl::StrCat("lowtide-", getpid(), "-", serial++, ".part");
  const SignalHold hold;
  const absl::Cleanup remover = [&temporary] { unlink(temporary.c_str()); };
  // A file without a name is gone even after SIGKILL. Not every file system has them.
  constexpr const char* kOpenFiles = "/proc/self/fd/";
  if (access(kOpenFiles, X_OK) == 0) {
    file = open(target.parent_path().c_str(), kWriting | O_TMPFILE, 0666);
  }
  const bool named = file < 0;
  if (named) file = open(temporary.c_str(), kWriting | O_CREAT | O_TRUNC, 0666);
  if (file < 0) return WriteFailed(path);
  if (struct stat old = {}; stat(target.c_str(), &old) == 0) fchmod(file, old.st_mode & ALLPERMS);
  LOWTIDE_RETURN_IF_ERROR(Fill(file, path, write));

  if (!named) {
    unlink(temporary.c_str());  // In containers, a process that was killed may have had this id.
    if (linkat(AT_FDCWD, absl::StrCat(kOpenFiles, file).c_str(), AT_FDCWD, temporary.c_str(),
               AT_SYMLINK_FOLLOW) != 0) {
      return WriteFailed(path);
    }
  }
  return rename(temporary.c_str(), target.c_str()) == 0 ? absl::OkStatus() : WriteFailed(path);
}

absl::Status WriteFile(const std::string& path, std::string_view contents) {
  return ReplaceFile(path, [&](const Sink& sink) {
    sink(contents);
    return absl::OkStatus();
  });
}

}  // namespace lowtide::core
