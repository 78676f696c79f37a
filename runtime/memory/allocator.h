// Keeps a device's memory under a limit, where it is allocated and on exact sizes.
//
// A request that fits is passed on to PyTorch. If it does not, the owner is asked to make room. If
// that is not enough, the request is served from the host: the op is slow, but inside the limit.

#ifndef LOWTIDE_RUNTIME_MEMORY_ALLOCATOR_H_
#define LOWTIDE_RUNTIME_MEMORY_ALLOCATOR_H_

#include <c10/core/Allocator.h>

#include <atomic>
#include <cstdint>
#include <limits>
#include <string>

#include "runtime/memory/backend.h"

namespace lowtide::core {

inline constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

// What becomes of a request for which no room can be made.
enum class Shortage : uint8_t {
  kSpill,   // It is served from the host, or failing that as with kExceed.
  kExceed,  // It passes the limit, if the device has the memory.
  kRefuse,  // It gets a null pointer.
};

// Any thread may call these.
class Allocator {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // Frees about that much if it can. Returns false if it freed nothing.
    virtual bool Reclaim(int64_t bytes) = 0;
    // Joins the device's gaps into one of that size, if it can.
    virtual void Compact(int64_t bytes) = 0;
    // Null if the host has no room either.
    virtual c10::DataPtr Spill(int64_t bytes) = 0;
    // For the error when neither the device nor the host has room.
    virtual std::string DescribeShortage() = 0;
  };

  Allocator(Backend& backend, Owner& owner) : backend_(backend), owner_(owner) {}

  c10::DataPtr Allocate(int64_t bytes, Shortage shortage);
  // Null unless it fits as things are.
  c10::DataPtr AllocateIfRoom(int64_t bytes);
  // Whether that much more now fits under the limit.
  bool MakeRoom(int64_t bytes);

  // Also forgets what has raised or lowered the last one.
  void SetLimit(int64_t bytes);
  int64_t limit_bytes() const { return limit_bytes_; }

  int64_t LiveBytes();
  // Memory that was there all along has been added to the count.
  void OnCounted() { Note(); }

  // Since the last ResetPeak. PyTorch's own peak, which the program may be reading, is left alone.
  int64_t peak_bytes() const { return peak_bytes_; }
  void ResetPeak() { peak_bytes_ = LiveBytes(); }
  // The count at which the device first ran out under this limit, or 0.
  int64_t ran_out_bytes() const { return ran_out_bytes_; }

 private:
  // Asking PyTorch for its count is slow. This one leaves out what has been freed since, so it is
  // brought up to date only when it seems to matter.
  int64_t MostLiveBytes() const {
    const int64_t freed_bytes = freed_bytes_;
    return given_bytes_ - freed_bytes;
  }
  c10::DataPtr Forward(int64_t bytes, int64_t limit_bytes);
  bool MakeRoomOnDevice(int64_t bytes, int attempt);
  void Note();

  Backend& backend_;
  Owner& owner_;
  std::atomic<int64_t> limit_bytes_ = kNoLimit;
  std::atomic<int64_t> asked_bytes_ = 0;       // Of PyTorch, which has yet to answer.
  std::atomic<int64_t> given_bytes_ = 0;       // Ever.
  std::atomic<int64_t> freed_bytes_ = 0;       // At least, of those.
  std::atomic<int64_t> cap_bytes_ = kNoLimit;  // The device's, if gaps there can be joined.
  std::atomic<int64_t> peak_bytes_ = 0;
  std::atomic<int64_t> ran_out_bytes_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_ALLOCATOR_H_
