#include "runtime/memory/host_heap.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/units.h"
#include "runtime/memory/host.h"

namespace lowtide::core {
namespace {

constexpr int64_t kHomeAlignment = 512;
// A new slab is this share of those before it, which bounds both their number and the waste.
constexpr int64_t kGrowthDivisor = 16;
constexpr int64_t kLeastSlabBytes = 256 * kKiB;
// Left to the rest of the program, and to the kernel.
constexpr int64_t kSpareDivisor = 16;
constexpr int64_t kLeastSpareBytes = 512 * kMiB;
constexpr int64_t kHugePageBytes = 2 * kMiB;

int64_t RoundUp(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

void HostHeap::Arena::Add(int64_t offset, int64_t length) {
  free.emplace(offset, length);
  by_length.emplace(length, offset);
}

void HostHeap::Arena::Remove(int64_t offset, int64_t length) {
  free.erase(offset);
  by_length.erase({length, offset});
}

int64_t HostHeap::Arena::ReleaseGaps() {
  const auto start = reinterpret_cast<int64_t>(slab->data());
  std::vector<Slab::Range> gaps;
  int64_t gap_bytes = 0;
  for (const auto& [offset, length] : free) {
    const int64_t begin = RoundUp(start + offset, kHugePageBytes) - start;
    const int64_t end = (start + offset + length) / kHugePageBytes * kHugePageBytes - start;
    if (begin >= end) continue;
    gaps.push_back({begin, end});
    gap_bytes += end - begin;
  }
  // Less is not worth pinning the rest again.
  if (gap_bytes <= reserved_bytes / kSpareDivisor || !slab->Release(gaps)) return 0;
  for (const auto [begin, end] : gaps) {
    const auto [offset, length] = *std::prev(free.upper_bound(begin));
    Remove(offset, length);
    if (offset < begin) Add(offset, begin - offset);
    if (end < offset + length) Add(end, offset + length - end);
  }
  reserved_bytes -= gap_bytes;
  return gap_bytes;
}

void HostHeap::Configure(std::optional<int64_t> limit_bytes, const std::string& dir) {
  const int64_t available_bytes = limit_bytes ? 0 : AvailableHostBytes();
  const std::scoped_lock lock(mutex_);
  if (std::exchange(dir_, dir) != dir) {
    for (Arena& arena : arenas_) arena.closed = true;
  }
  const int64_t spare_bytes = std::max(available_bytes / kSpareDivisor, kLeastSpareBytes);
  usage_.limit_bytes = limit_bytes.value_or(
      usage_.reserved_bytes + std::max<int64_t>(available_bytes - spare_bytes, 0) / LocalRanks());
  configured_bytes_ = usage_.limit_bytes;
  usage_.limited_by_user = limit_bytes.has_value();
  usage_.failure = absl::OkStatus();
}

void* HostHeap::Take(int64_t bytes) {
  bytes = RoundUp(bytes, kHomeAlignment);
  const std::scoped_lock lock(mutex_);
  if (usage_.used_bytes + bytes > usage_.limit_bytes) return nullptr;
  // The first slab that has room, so that the last ones drain when less is needed.
  auto arena = std::ranges::find_if(arenas_, [&](const Arena& each) {
    return !each.closed && !each.by_length.empty() && each.by_length.rbegin()->first >= bytes;
  });
  if (arena == arenas_.end()) {
    if (absl::Status grown = Grow(bytes); !grown.ok()) {
      usage_.failure = std::move(grown);
      usage_.limit_bytes = usage_.used_bytes;
      return nullptr;
    }
    arena = std::prev(arenas_.end());
  }
  const auto [length, offset] = *arena->by_length.lower_bound({bytes, 0});
  arena->Remove(offset, length);
  if (length > bytes) arena->Add(offset + bytes, length - bytes);
  arena->used_bytes += bytes;
  arena->idle = false;
  high_water_bytes_ = std::max(high_water_bytes_, usage_.used_bytes += bytes);
  return arena->slab->data() + offset;
}

absl::Status HostHeap::Grow(int64_t bytes) {
  // Others may have taken memory since the limit was set.
  const int64_t available_bytes = AvailableHostBytes();
  const int64_t room_bytes = available_bytes - kLeastSpareBytes;
  if (bytes > room_bytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("The host has only ", FormatBytes(available_bytes), " of memory left."));
  }
  const int64_t ahead_bytes =
      std::min(usage_.reserved_bytes / kGrowthDivisor, configured_bytes_ - usage_.reserved_bytes);
  const int64_t wanted_bytes = std::max(ahead_bytes, kLeastSlabBytes);
  // A model has many tensors of each size.
  const int64_t slab_bytes = std::clamp(wanted_bytes, bytes, room_bytes) / bytes * bytes;
  Arena arena;
  LOWTIDE_ASSIGN_OR_RETURN(arena.slab, backend_.MapSlab(slab_bytes, dir_));
  arena.bytes = arena.reserved_bytes = slab_bytes;
  arena.Add(0, slab_bytes);
  arenas_.push_back(std::move(arena));
  usage_.reserved_bytes += slab_bytes;
  if (auto* tell = on_growth.load()) tell(usage_.reserved_bytes);
  return absl::OkStatus();
}

void HostHeap::Give(void* home, int64_t bytes) {
  int64_t length = RoundUp(bytes, kHomeAlignment);
  const std::scoped_lock lock(mutex_);
  Arena& arena = arenas_[ArenaOf(home) - arenas_.data()];
  arena.used_bytes -= length;
  usage_.used_bytes -= length;
  int64_t offset = static_cast<char*>(home) - arena.slab->data();
  if (const auto after = arena.free.find(offset + length); after != arena.free.end()) {
    length += after->second;
    arena.Remove(after->first, after->second);
  }
  if (const auto next = arena.free.lower_bound(offset); next != arena.free.begin()) {
    if (const auto [before, gap] = *std::prev(next); before + gap == offset) {
      offset = before;
      length += gap;
      arena.Remove(before, gap);
    }
  }
  arena.Add(offset, length);
}

const HostHeap::Arena* HostHeap::ArenaOf(const void* address) const {
  for (const Arena& arena : arenas_) {
    if (address >= arena.slab->data() && address < arena.slab->data() + arena.bytes) return &arena;
  }
  return nullptr;
}

bool HostHeap::Contains(const void* address) const {
  const std::scoped_lock lock(mutex_);
  return ArenaOf(address) != nullptr;
}

std::vector<std::unique_ptr<Slab>> HostHeap::TakeIdleSlabs(bool at_once) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::unique_ptr<Slab>> slabs;
  for (Arena& arena : arenas_) {
    if (arena.used_bytes > 0) continue;
    if (!std::exchange(arena.idle, true) && !arena.closed && !at_once) continue;
    usage_.reserved_bytes -= arena.reserved_bytes;
    slabs.push_back(std::move(arena.slab));
  }
  std::erase_if(arenas_, [](const Arena& arena) { return !arena.slab; });
  if (at_once && !slabs.empty()) ForgetRefusal();
  return slabs;
}

void HostHeap::ReleaseGaps(std::span<const Home> quiet) {
  const std::scoped_lock lock(mutex_);
  std::vector<int64_t> quiet_bytes(arenas_.size());
  for (const auto [address, bytes] : quiet) {
    quiet_bytes[ArenaOf(address) - arenas_.data()] += RoundUp(bytes, kHomeAlignment);
  }
  for (size_t index = 0; Arena& arena : arenas_) {
    const int64_t bytes = quiet_bytes[index++] == arena.used_bytes ? arena.ReleaseGaps() : 0;
    usage_.reserved_bytes -= bytes;
    if (bytes > 0) ForgetRefusal();
  }
}

void HostHeap::ForgetRefusal() {
  usage_.limit_bytes = configured_bytes_;
  usage_.failure = absl::OkStatus();
}

void HostHeap::BeforeFork() {
  mutex_.lock();
  for (Arena& arena : arenas_) arena.closed |= arena.slab->Unshare();
}

HostHeap::Usage HostHeap::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

int64_t HostHeap::TakeHighWater() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(high_water_bytes_, usage_.used_bytes);
}

}  // namespace lowtide::core
