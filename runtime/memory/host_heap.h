// Homes: the places off the device where buffers go. Any thread may call these.

#ifndef LOWTIDE_RUNTIME_MEMORY_HOST_HEAP_H_
#define LOWTIDE_RUNTIME_MEMORY_HOST_HEAP_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "runtime/memory/backend.h"

namespace lowtide::core {

class HostHeap {
 public:
  explicit HostHeap(Backend& backend) : backend_(backend) {}

  // Is told of the bytes reserved whenever a slab is added. It must not allocate tensors.
  static inline std::atomic<void (*)(int64_t)> on_growth = nullptr;

  // With no limit of the user's, it is this rank's share of what the host can spare.
  void Configure(std::optional<int64_t> limit_bytes, const std::string& dir);

  // Contiguous, and aligned as the device's own blocks are. Null if there is no room.
  void* Take(int64_t bytes);
  void Give(void* home, int64_t bytes);
  bool Contains(const void* address) const;

  // The slabs that nothing has been in since the last call, or with `at_once` all that are empty.
  // The device must be done with them.
  std::vector<std::unique_ptr<Slab>> TakeIdleSlabs(bool at_once);

  // Gives back what lies between homes, in each slab whose homes are all `quiet`: the device is
  // done with those and with the gaps, and nobody uses them during the call.
  struct Home {
    const void* address;
    int64_t bytes;
  };
  void ReleaseGaps(std::span<const Home> quiet);

  // Around a fork. What is in the heap stays, but neither process sees the other's changes.
  void BeforeFork();
  void AfterFork() { mutex_.unlock(); }

  struct Usage {
    int64_t limit_bytes = 0;  // Lowered to what there is, if the host or the disk runs out first.
    bool limited_by_user = false;
    int64_t used_bytes = 0;
    int64_t reserved_bytes = 0;
    absl::Status failure;  // Why the last home was refused, if one was.
  };
  Usage usage() const;
  bool refused() const { return !usage().failure.ok(); }
  // The most that was in use since the last call.
  int64_t TakeHighWater();

 private:
  // A home lies in one slab: a GPU's copies cannot cross from one into the next.
  struct Arena {
    void Add(int64_t offset, int64_t length);
    void Remove(int64_t offset, int64_t length);
    int64_t ReleaseGaps();  // Returns their bytes.

    std::unique_ptr<Slab> slab;
    int64_t bytes = 0;
    int64_t reserved_bytes = 0;  // Less the gaps that it has released.
    int64_t used_bytes = 0;
    bool idle = false;
    bool closed = false;                              // To new homes.
    std::map<int64_t, int64_t> free;                  // From offset to length.
    std::set<std::pair<int64_t, int64_t>> by_length;  // The same, the other way round.
  };

  absl::Status Grow(int64_t bytes);
  void ForgetRefusal();
  const Arena* ArenaOf(const void* address) const;

  Backend& backend_;
  mutable std::mutex mutex_;
  std::string dir_;
  std::vector<Arena> arenas_;
  Usage usage_;
  int64_t configured_bytes_ = 0;
  int64_t high_water_bytes_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_HOST_HEAP_H_
