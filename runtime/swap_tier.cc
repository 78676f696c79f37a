#include "runtime/swap_tier.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "graph/status.h"
#include "graph/units.h"

namespace lowtide::core {
namespace {

// Copies between page-aligned addresses are the fastest.
constexpr int64_t kPageBytes = 4 * kKiB;

int64_t WholePages(int64_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

c10::Stream NewStream(c10::Device device) {
  if (device.is_cpu()) return CurrentStream(device);
  return c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
}

}  // namespace

c10::Stream CurrentStream(c10::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, device);
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

c10::Storage AllocateStorage(c10::Device device, int64_t bytes) {
  const c10::DeviceGuard guard(device);
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetAllocator(device.type()),
          /*resizable=*/true};
}

absl::StatusOr<std::shared_ptr<SwapTier>> SwapTier::Create(c10::Device device, int64_t limit_bytes,
                                                           const std::string& dir) {
  std::unique_ptr<SwapSpace> space;
  if (limit_bytes > 0) {
    LOWTIDE_ASSIGN_OR_RETURN(space, Backend::For(device).MakeSwapSpace(dir));
  }
  return std::shared_ptr<SwapTier>(new SwapTier(device, limit_bytes, std::move(space)));
}

SwapTier::SwapTier(c10::Device device, int64_t limit_bytes, std::unique_ptr<SwapSpace> space)
    : device_(device),
      limit_bytes_(limit_bytes),
      free_{{0, std::numeric_limits<int64_t>::max()}},
      space_(std::move(space)),
      out_stream_(NewStream(device)),
      in_stream_(NewStream(device)),
      computed_(device.type()) {}

std::unique_ptr<HostCopy> SwapTier::Offload(const c10::Storage& storage, c10::Stream compute) {
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  const int64_t used_before = used_bytes_;
  if (bytes == 0 || used_before + bytes > limit_bytes_) return nullptr;

  auto copy = std::make_unique<HostCopy>(shared_from_this(), bytes, compute);
  Follow(out_stream_, compute);
  absl::Status status;
  int64_t done = 0;
  for (const Extent& extent : copy->extents_) {
    status = space_->Write(extent.offset, static_cast<const char*>(storage.data()) + done,
                           std::min(extent.bytes, bytes - done), out_stream_);
    if (!status.ok()) break;
    done += extent.bytes;
  }
  copy->MarkInFlight(out_stream_);
  if (status.ok()) return copy;
  failure_ = status;
  limit_bytes_ = used_before;
  return nullptr;
}

SwapTier::Extents SwapTier::Take(int64_t bytes) {
  Extents extents;
  used_bytes_ += bytes;
  for (int64_t wanted = WholePages(bytes); wanted > 0;) {
    const auto [offset, length] = *free_.begin();
    free_.erase(free_.begin());
    const int64_t taken = std::min(length, wanted);
    if (taken < length) free_[offset + taken] = length - taken;
    extents.push_back({offset, taken});
    wanted -= taken;
  }
  return extents;
}

void SwapTier::Give(const Extents& extents) {
  for (Extent extent : extents) {
    if (auto after = free_.extract(extent.offset + extent.bytes)) extent.bytes += after.mapped();
    const auto given = free_.emplace(extent.offset, extent.bytes).first;
    if (given == free_.begin()) continue;
    if (const auto before = std::prev(given); before->first + before->second == extent.offset) {
      before->second += extent.bytes;
      free_.erase(given);
    }
  }
}

void SwapTier::Follow(c10::Stream copy_stream, c10::Stream compute) {
  if (device_.is_cpu()) return;
  computed_.record(compute);
  computed_.block(copy_stream);
}

HostCopy::HostCopy(std::shared_ptr<SwapTier> tier, int64_t bytes, c10::Stream compute)
    : tier_(std::move(tier)),
      bytes_(bytes),
      extents_(tier_->Take(bytes)),
      compute_(compute),
      copied_(compute.device_type()) {}

// The next copy into these extents follows compute, and so comes after the last one here.
HostCopy::~HostCopy() {
  try {
    Join();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call says so.
  }
  tier_->Give(extents_);
  tier_->used_bytes_ -= bytes_;
}

c10::Storage HostCopy::Prefetch() {
  Join();
  c10::Storage storage = AllocateStorage(tier_->device_, bytes_);
  // Kernels already queued may still be using the block that was just allocated.
  tier_->Follow(tier_->in_stream_, compute_);
  int64_t done = 0;
  for (const SwapTier::Extent& extent : extents_) {
    const absl::Status status =
        tier_->space_->Read(extent.offset, static_cast<char*>(storage.mutable_data()) + done,
                            std::min(extent.bytes, bytes_ - done), tier_->in_stream_);
    TORCH_CHECK(status.ok(), "Lowtide cannot read a swapped tensor back. ",
                std::string(status.message()));
    done += extent.bytes;
  }
  MarkInFlight(tier_->in_stream_);
  return storage;
}

void HostCopy::Join() {
  if (std::exchange(in_flight_, false)) copied_.block(compute_);
}

void HostCopy::MarkInFlight(c10::Stream copy_stream) {
  if (copy_stream.device().is_cpu()) return;
  copied_.record(copy_stream);
  in_flight_ = true;
}

}  // namespace lowtide::core
