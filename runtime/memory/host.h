// What the machine has to give.

#ifndef LOWTIDE_RUNTIME_MEMORY_HOST_H_
#define LOWTIDE_RUNTIME_MEMORY_HOST_H_

#include <cstdint>
#include <string>

namespace lowtide::core {

// What this process can take before the kernel kills something: what is available on the host, and
// in each control group around the process. `root` is where /proc and /sys are.
int64_t AvailableHostBytes(const std::string& root = "");

// The ranks on this machine, as torchrun, Slurm and MPI's launchers tell of them.
int LocalRanks();

// The first of $TMPDIR, /tmp and /var/tmp that is on a disk.
std::string DefaultSwapDir();

std::string CpuName();

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_HOST_H_
