#include "runtime/memory/host.h"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/units.h"

namespace lowtide::core {
namespace {

// What follows `prefix` on the first line of a file that starts with it.
std::string ReadField(const std::string& path, absl::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (absl::StartsWith(line, prefix)) {
      return std::string(absl::StripAsciiWhitespace(absl::StripPrefix(line, prefix)));
    }
  }
  return "";
}

std::optional<int64_t> ReadNumber(const std::string& path, absl::string_view prefix = "") {
  int64_t number = 0;
  if (!absl::SimpleAtoi(absl::StripSuffix(ReadField(path, prefix), " kB"), &number)) return {};
  return number;
}

// The names in one version of control groups.
struct Hierarchy {
  const char* controller;
  const char* mount;
  const char* limit;
  // A group gives up its page cache on demand, but not these.
  std::array<const char*, 2> used;
};
constexpr std::array<Hierarchy, 2> kHierarchies = {{
    {"memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", {"total_rss ", "total_shmem "}},
    {"", "/sys/fs/cgroup", "memory.max", {"anon ", "shmem "}},
}};

std::string OwnGroup(const std::string& root, const Hierarchy& hierarchy) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (std::ranges::count(controllers, hierarchy.controller) > 0) return fields[2];
  }
  return "";
}

}  // namespace

int64_t AvailableHostBytes(const std::string& root) {
  int64_t bytes = ReadNumber(root + "/proc/meminfo", "MemAvailable:").value_or(0) * kKiB;
  for (const Hierarchy& hierarchy : kHierarchies) {
    // Up to the mount itself, which in a container is the container's group.
    for (std::string group = OwnGroup(root, hierarchy);;) {
      const std::string dir = absl::StrCat(root, hierarchy.mount, group, "/");
      if (std::optional<int64_t> left = ReadNumber(dir + hierarchy.limit)) {
        for (const char* field : hierarchy.used) {
          *left -= ReadNumber(dir + "memory.stat", field).value_or(0);
        }
        bytes = std::min(bytes, *left);
      }
      const size_t slash = group.rfind('/');
      if (slash == std::string::npos) break;
      group.resize(slash);
    }
  }
  return std::max<int64_t>(bytes, 0);
}

int LocalRanks() {
  int ranks = 1;
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                           "MV2_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"}) {
    const char* text = std::getenv(name);
    if (text == nullptr) continue;
    // Slurm lists every node, as in "8(x3),4". The largest count is safe on all of them.
    for (const absl::string_view node : absl::StrSplit(text, ',')) {
      int count = 0;
      if (absl::SimpleAtoi(node.substr(0, node.find('(')), &count)) ranks = std::max(ranks, count);
    }
  }
  return ranks;
}

std::string DefaultSwapDir() {
  const char* named = std::getenv("TMPDIR");
  for (const char* dir : {named != nullptr ? named : "", "/tmp", "/var/tmp"}) {
    struct statfs system{};
    if (statfs(dir, &system) == 0 && system.f_type != TMPFS_MAGIC && system.f_type != RAMFS_MAGIC &&
        access(dir, W_OK) == 0) {
      return dir;
    }
  }
  return "";
}

std::string CpuName() {
  const std::string field = ReadField("/proc/cpuinfo", "model name");
  return field.empty() ? "CPU" : std::string(absl::StripPrefix(field, ": "));
}

}  // namespace lowtide::core
