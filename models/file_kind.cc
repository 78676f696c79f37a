#include "models/file_kind.h"

#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/units.h"
#include "models/errors.h"

namespace lowtide::core {
namespace {

using caffe2::serialize::PyTorchStreamReader;

constexpr int64_t kMaxFileBytes = 1024 * kGiB;
// Code and pickles; tensors' contents are apart from those.
constexpr int64_t kMaxProgramBytes = 256 * kMiB;
// TorchScript's parser recurses without a limit of its own.
constexpr int kMaxCodeNesting = 1000;

std::string Record(PyTorchStreamReader& archive, const std::string& name) {
  std::string contents(archive.getRecordSize(name), '\0');
  archive.getRecord(name, contents.data(), contents.size());
  return contents;
}

// The printer indents by two spaces, and ends no line inside a string.
bool NestsTooDeeply(const std::string& code) {
  for (const absl::string_view line : absl::StrSplit(code, '\n')) {
    auto depth = static_cast<int64_t>(std::min(line.find_first_not_of(' '), line.size()) / 2);
    bool quoted = false;
    for (size_t i = 0; i < line.size() && depth <= kMaxCodeNesting; ++i) {
      const char c = line[i];
      if (c == '\\') ++i;
      if (c == '"') quoted = !quoted;
      if (!quoted && (c == '(' || c == '[' || c == '{')) ++depth;
      if (!quoted && (c == ')' || c == ']' || c == '}')) --depth;
    }
    if (depth > kMaxCodeNesting) return true;
  }
  return false;
}

absl::Status CheckLimits(PyTorchStreamReader& archive, const std::string& path) {
  const std::vector<std::string> names = archive.getAllRecords();
  double all_bytes = 0;
  double program_bytes = 0;
  for (const std::string& name : names) {
    const auto bytes = static_cast<double>(archive.getRecordSize(name));
    all_bytes += bytes;
    if (name.ends_with(".py") || name.ends_with("pkl")) program_bytes += bytes;
  }
  if (all_bytes > kMaxFileBytes || program_bytes > kMaxProgramBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        path, " unpacks to more than the limit of ", FormatBytes(kMaxProgramBytes), " of code and ",
        FormatBytes(kMaxFileBytes), " in all. Keep large data in tensors, not in lists."));
  }
  for (const std::string& name : names) {
    if (name.starts_with("code/") && name.ends_with(".py") &&
        NestsTooDeeply(Record(archive, name))) {
      return absl::InvalidArgumentError(absl::StrCat(path, " has code that is nested more than ",
                                                     kMaxCodeNesting, " deep. Flatten it."));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<FileKind> IdentifyArchive(const std::string& path) {
  try {
    PyTorchStreamReader archive(path);
    if (archive.hasRecord("archive_format") ||
        archive.hasRecord("serialized_exported_program.json")) {
      return FileKind::kExportedProgram;
    }
    LOWTIDE_RETURN_IF_ERROR(CheckLimits(archive, path));
    if (archive.hasRecord("model.json")) return FileKind::kEarlyTorchScript;
    if (archive.hasRecord("constants.pkl")) return FileKind::kTorchScript;
    if (!archive.hasRecord("data.pkl")) return FileKind::kUnknown;
    return absl::StrContains(Record(archive, "data.pkl"), "_forward_hooks")
               ? FileKind::kPickledModule
               : FileKind::kTensors;
  } catch (const std::exception& error) {
    const std::string reason = Reason(error);
    if (absl::StrContains(reason, "maximum supported version")) {
      return absl::InvalidArgumentError(absl::StrCat(
          path, " was saved by a newer PyTorch. Upgrade torch, and install Lowtide again."));
    }
    if (absl::StrContains(reason, "not in a subdirectory") ||
        absl::StrContains(reason, "hasRecord(\"version\")")) {
      return FileKind::kUnknown;
    }
    return Damaged(path);
  }
}

}  // namespace

std::unordered_map<std::string, std::string> ReadExtraFiles(const std::string& path) {
  constexpr std::string_view kFolder = "extra/";
  PyTorchStreamReader archive(path);
  std::unordered_map<std::string, std::string> files;
  for (const std::string& name : archive.getAllRecords()) {
    if (name.starts_with(kFolder) && !name.ends_with('/')) {
      files[name.substr(kFolder.size())] = Record(archive, name);
    }
  }
  return files;
}

absl::Status Damaged(const std::string& path) {
  return absl::InvalidArgumentError(
      absl::StrCat(path, " is truncated or damaged. Copy or save it again."));
}

absl::StatusOr<FileKind> IdentifyFile(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::exists(path, error)) {
    return absl::NotFoundError(absl::StrCat(path, " does not exist. Check the path."));
  }
  if (!std::filesystem::is_regular_file(path, error)) {
    return absl::InvalidArgumentError(absl::StrCat(path, " is not a file. Name the file itself."));
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    return absl::InvalidArgumentError(
        absl::StrCat("Cannot read ", path, ". Check its permissions."));
  }
  std::string head(32, '\0');
  file.read(head.data(), std::ssize(head));
  head.resize(static_cast<size_t>(file.gcount()));

  if (head.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(path, " is empty. Copy or save it again."));
  }
  if (head.starts_with("version https://git-lfs")) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, " is a Git LFS pointer. Run `git lfs pull` to get the file."));
  }
  if (head.starts_with("PK")) return IdentifyArchive(path);
  if (head.starts_with("\x93NUMPY")) return FileKind::kNumpy;
  // An eight-byte length, and then JSON.
  if (head.find("{\"") == 8) return FileKind::kSafetensors;
  return head.starts_with('\x80') ? FileKind::kPlainPickle : FileKind::kUnknown;
}

}  // namespace lowtide::core
