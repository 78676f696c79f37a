// Moves buffers between the device and their homes, behind the storages that have them.
//
// The pager owns a buffer's memory. Its storage has only a token: a pointer to the block or the
// home, whose deleter tells the pager. Whenever the program runs, that pointer leads to current
// bytes, in stream order, and carries a tripwire unless it is leased.
//
// Memory is allocated and freed on the program's own streams, after they have been made to wait for
// any copy. `record_stream` on a copy stream would free it late, and at no fixed point.

#ifndef LOWTIDE_RUNTIME_MEMORY_PAGER_H_
#define LOWTIDE_RUNTIME_MEMORY_PAGER_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/Storage.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "runtime/hooks/tripwire.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/buffer.h"
#include "runtime/memory/host_heap.h"
#include "runtime/memory/lock.h"

namespace lowtide::core {

// All but the first group of functions need the lock. One for each device, and never destroyed.
class Pager final : private Alarm {
 public:
  class Guardian {
   public:
    virtual ~Guardian() = default;
    // Raw code is about to get a guarded buffer, or its storage has let go of it. It can still be
    // cloned.
    virtual void Rescue(Buffer& buffer) = 0;
  };

  Pager(c10::Device device, Allocator& allocator, Lock& lock);
  void set_guardian(Guardian& guardian) { guardian_ = &guardian; }

  // --- For any thread ---

  // Host memory that passes for the device's. Null if there is no room.
  c10::DataPtr Spill(int64_t bytes);
  bool FreeSpilled(void* address);
  // Gives a storage that lease, from when a pager meets it.
  static void Promise(const c10::Storage& storage, Lease lease);
  HostHeap& heap() { return heap_; }

  // --- Buffers ---

  // Takes in the spills and the frees that came while the lock was taken.
  void Drain();
  BufferPtr Find(const c10::Storage& storage);
  bool IsSpilled(const c10::Storage& storage) const {
    return storage.data_ptr().get_deleter() == deleter_;
  }
  enum class Origin : uint8_t {
    kForward,  // An op of a forward pass has just made it.
    kFresh,    // Another op has.
    kWeight,   // The model's.
    kUnknown,  // Anyone may have its address.
    kWork,     // A collective is still filling it, on another thread or stream.
  };
  // Takes charge of the storage's memory. Null if that belongs to someone else.
  BufferPtr Adopt(const c10::Storage& storage, Origin origin);
  BufferPtr Adopt(const at::TensorBase& tensor, Origin origin);
  // A new storage with the buffer's bytes, copied on the current stream.
  c10::Storage Clone(Buffer& buffer);

  // --- Moves. Each does nothing, and says so, if it would not be safe. ---

  bool Movable(Buffer& buffer);
  // Starts a copy to a home, unless that is current.
  bool Offload(Buffer& buffer);
  // Frees the block of a buffer that has a home.
  bool Evict(Buffer& buffer);
  // Starts a copy to a block.
  bool Prefetch(Buffer& buffer);
  // Leaves the buffer in a block alone.
  bool Recall(Buffer& buffer);
  // Opens a gap of that size on the device, by moving buffers that `may_move` to other blocks.
  bool Compact(int64_t bytes, absl::FunctionRef<bool(Buffer&)> may_move);
  // If the host has refused a slab, gives it back what lies between homes. True if that was any.
  bool CompactHost();

  // --- Ops ---

  // Keeps the buffer from being evicted, and takes its wire off, until GiveBack.
  void Borrow(Buffer& buffer);
  // Readies a borrowed buffer for a kernel on `stream`. One that is at home is used there, unless
  // it is `wanted` on the device and there is room.
  void Present(Buffer& buffer, c10::Stream stream, bool writes, bool wanted);
  void GiveBack(Buffer& buffer, bool wrote);
  // For an op on a storage that has no buffer, and is to get none from it. Until EndVisit, no other
  // thread can adopt that.
  void Visit(const c10::StorageImpl* storage, c10::Stream stream);
  void EndVisit(const c10::StorageImpl* storage);
  void RecordStream(const void* address, c10::Stream stream);

  // --- Raw pointers ---

  // Looks at the buffer's wire.
  void Poll(Buffer& buffer);
  void PollAll();
  void Grant(Buffer& buffer, Lease lease);
  // Ends its lease if that is no longer than `longest`.
  void Revoke(Buffer& buffer, Lease longest);
  // Ends the lease that a custom function has on the output that it filled.
  void Renew(Buffer& buffer);
  // Has the guardian told before anything but an op can change the buffer.
  void Guard(Buffer& buffer, bool guarded);

  // While it is frozen, for a CUDA graph's capture, nothing moves and all leases are for life.
  void Freeze(bool frozen);
  bool frozen() const { return freezes_ > 0; }

  void BeforeFork();
  void AfterFork(bool in_child);

  // --- Steps ---

  void EndStep();
  // Gives the host back the slabs that have been empty for a step, or all that are.
  void TrimHeap(bool at_once);
  // Gives back to PyTorch every buffer that is in a block alone and unguarded.
  void ReleaseResidents();
  std::vector<BufferPtr> All() const;

  // Those that have blocks, the least recently used first.
  const std::list<Buffer*>& residents() const { return residents_; }
  int64_t least_paged_bytes() const { return least_paged_bytes_; }
  int64_t clock() const { return clock_; }
  // What plain PyTorch would have on the device, and is not.
  int64_t away_bytes() const { return away_bytes_; }
  // Of the buffers that have homes.
  int64_t homes() const { return homes_; }
  int64_t fleeting_home_bytes() const { return fleeting_home_bytes_; }
  struct Traffic {
    int64_t out_bytes = 0;
    int64_t in_bytes = 0;
    int64_t spilled_bytes = 0;
  };
  Traffic traffic() const { return traffic_; }

  Link& link() { return *link_; }
  std::unique_ptr<Link> ExchangeLink(std::unique_ptr<Link> link);
  // Slow: for tests.
  absl::Status Check();

 private:
  template <size_t kSlot>
  static void Delete(void* address);
  void OnFree(void* address);
  void Ring(c10::StorageImpl& storage) override;

  c10::DataPtr Token(void* address) const { return {address, address, deleter_, device_}; }
  static c10::Storage Hold(const Buffer& buffer);
  Lease FirstLease(const c10::Storage& storage, Origin origin);
  void Move(Buffer& buffer, Place place, c10::DataPtr block = {}, void* home = nullptr);
  void Show(Buffer& buffer);
  void Use(Buffer& buffer, c10::Stream stream);
  void Touch(Buffer& buffer);
  void Fetch(Buffer& buffer);
  bool Relocate(Buffer& buffer, c10::DataPtr block);
  void FreeBlock(Buffer& buffer);
  void FreeHome(Buffer& buffer);
  void Destroy(Buffer& buffer);

  static constexpr size_t kMostDevices = 65;
  static inline std::array<std::atomic<Pager*>, kMostDevices> pagers_{};

  c10::DeleterFnPtr deleter_ = nullptr;
  c10::Device device_;
  Backend& backend_;
  Allocator& allocator_;
  Lock& lock_;
  int64_t least_paged_bytes_ = backend_.LeastPagedBytes();
  Guardian* guardian_ = nullptr;
  HostHeap heap_;
  std::unique_ptr<Link> link_;

  absl::flat_hash_map<const void*, BufferPtr> by_address_;  // Of blocks and of homes.
  std::list<Buffer*> residents_;
  std::unordered_multiset<const c10::StorageImpl*> visited_;
  absl::InlinedVector<c10::Stream, 1> visitors_streams_;
  int64_t clock_ = 0;
  int64_t away_bytes_ = 0;
  int64_t homes_ = 0;
  int64_t fleeting_home_bytes_ = 0;
  Traffic traffic_;
  std::atomic<int> freezes_ = 0;
  std::optional<bool> has_older_graphs_;
  bool abandoned_ = false;  // In a forked child, which may not touch a GPU.

  struct Spilled {
    void* home;
    int64_t bytes;
    c10::Stream stream;
  };
  std::mutex inbox_mutex_;
  absl::InlinedVector<c10::Stream, 1>
      streams_;  // All that buffers have used. Set under both locks.
  std::vector<Spilled> spilled_;
  std::vector<void*> freed_;
  std::atomic<bool> has_mail_ = false;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_PAGER_H_
