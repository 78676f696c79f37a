// Copies of storages, kept off the device.
//
// On a GPU the copies run on two streams of their own, ordered against compute by events. Device
// memory is always allocated and freed on the compute stream, after it has been made to wait for
// the copy: record_stream would free it late, and at no fixed point.

#ifndef LOWTIDE_RUNTIME_SWAP_TIER_H_
#define LOWTIDE_RUNTIME_SWAP_TIER_H_

#include <c10/core/Event.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "runtime/backend.h"

namespace lowtide::core {

class HostCopy;

class SwapTier : public std::enable_shared_from_this<SwapTier> {
 public:
  static absl::StatusOr<std::shared_ptr<SwapTier>> Create(c10::Device device, int64_t limit_bytes,
                                                          const std::string& dir);

  // Starts copying `storage`, as `compute` leaves it. Null if there is no room. The caller keeps
  // the storage until it has called Join.
  std::unique_ptr<HostCopy> Offload(const c10::Storage& storage, c10::Stream compute);

  // Lowered to what was in use if the disk or the host's memory runs out first.
  int64_t limit_bytes() const { return limit_bytes_; }
  // Why that happened, if it did.
  const absl::Status& failure() const { return failure_; }

  c10::Device device() const { return device_; }

 private:
  friend class HostCopy;

  struct Extent {
    int64_t offset = 0;
    int64_t bytes = 0;
  };
  using Extents = absl::InlinedVector<Extent, 2>;

  SwapTier(c10::Device device, int64_t limit_bytes, std::unique_ptr<SwapSpace> space);

  // A copy may lie in several extents, so the tier never fragments.
  Extents Take(int64_t bytes);
  void Give(const Extents& extents);
  void Follow(c10::Stream copy_stream, c10::Stream compute);

  c10::Device device_;
  int64_t limit_bytes_;
  int64_t used_bytes_ = 0;
  std::map<int64_t, int64_t> free_;  // From offset to length.
  std::unique_ptr<SwapSpace> space_;
  absl::Status failure_;
  c10::Stream out_stream_;
  c10::Stream in_stream_;
  c10::Event computed_;
};

class HostCopy {
 public:
  HostCopy(std::shared_ptr<SwapTier> tier, int64_t bytes, c10::Stream compute);
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;
  ~HostCopy();

  // Starts copying back into a new storage, which must not be read or freed before Join.
  c10::Storage Prefetch();

  // Makes compute wait for the copy in flight, if there is one. The host does not wait.
  void Join();

 private:
  friend class SwapTier;

  void MarkInFlight(c10::Stream copy_stream);

  std::shared_ptr<SwapTier> tier_;
  int64_t bytes_;
  SwapTier::Extents extents_;
  c10::Stream compute_;
  c10::Event copied_;
  bool in_flight_ = false;
};

// Uninitialized, on the current stream.
c10::Storage AllocateStorage(c10::Device device, int64_t bytes);

c10::Stream CurrentStream(c10::Device device);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_SWAP_TIER_H_
