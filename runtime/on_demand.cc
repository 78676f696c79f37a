#include "runtime/on_demand.h"

#include <algorithm>
#include <vector>

namespace lowtide::core {
namespace {

// Reruns behind one value may allocate this many times the largest value: about one transformer
// layer or residual block. Backward then needs room for one such stretch at a time.
constexpr int64_t kStretch = 6;
constexpr int kMostDoublings = 12;

// Bounds the work when a budget is so tight that reruns keep evicting each other's results.
constexpr int kMaxReruns = 8;

// Masks and position tables feed every layer. Holding them is cheaper than chaining through them.
constexpr int64_t kSmallInputRatio = 8;

// What was among this many last operands is likely to be used again soon.
constexpr int64_t kRecentUses = 256;

class Eviction {
 public:
  Eviction(Pager& pager, Lineage& lineage, const Demand& demand)
      : pager_(pager), lineage_(lineage), demand_(demand), host_(pager.heap().usage()) {
    // Evicting changes the pager's list, so this works on one of its own.
    for (Buffer* buffer : pager.residents()) {
      if (demand.reach == Reach::kStale && buffer->last_use >= demand.stale_until) break;
      TrackedPtr value = lineage.Of(*buffer);
      if (value && value->held && !value->weight) {
        largest_bytes_ = std::max(largest_bytes_, value->bytes);
      }
      const bool idle = value && !value->weight && Lineage::Idle(*value);
      if (idle) idle_bytes_ += value->bytes;
      if (!idle && buffer->exposed) exposed_bytes_ += buffer->bytes;
      resident_bytes_ += buffer->bytes;
      if (idle || buffer->home != nullptr || demand.reach != Reach::kUnseen) {
        candidates_.push_back({buffer->shared_from_this(), idle ? std::move(value) : nullptr});
      }
    }
  }

  int Run() {
    if (demand_.reach == Reach::kStale) {
      PageOut();
      return evictions_;
    }
    Pass([&](Candidate& each) { return each.buffer->place == Place::kLeaving && Swap(each); });
    if (demand_.pages) PageOut();
    // What backward has brought back is about to be used.
    const bool can_page = demand_.reach == Reach::kAll && host_.limit_bytes > 0;
    EvictSaved(can_page ? demand_.backward_since : kNoLimit);
    if (!demand_.urgent) return evictions_;
    PageOut();
    Pass([&](Candidate& each) { return Swap(each); });
    const int64_t any = RerunLimits().bytes - 1;
    Pass([&](Candidate& each) { return IsLeaf(each) && Recompute(each, any); });
    Pass([&](Candidate& each) { return Recompute(each, any); });
    return evictions_;
  }

 private:
  struct Candidate {
    BufferPtr buffer;
    TrackedPtr idle;  // Its value, if only Lowtide has that.
  };

  template <typename Evict>
  void Pass(const Evict& evict) {
    for (Candidate& each : candidates_) {
      if (freed_bytes_ >= demand_.bytes) return;
      if (!each.buffer->block || !evict(each)) continue;
      freed_bytes_ += each.buffer->counted_bytes;
      ++evictions_;
    }
  }

  static bool IsLeaf(const Candidate& each) { return each.idle && each.idle->readers == 0; }

  bool Recompute(Candidate& each, int64_t rerun_bytes) {
    return each.idle && demand_.may_recompute &&
           lineage_.Drop(*each.idle, {.bytes = rerun_bytes,
                                      .reruns = kMaxReruns,
                                      .hold_bytes = each.idle->bytes / kSmallInputRatio});
  }

  bool Swap(Candidate& each) {
    Buffer& buffer = *each.buffer;
    if (each.idle) pager_.Revoke(buffer, Lease::kAlias);
    const bool unseen = each.idle || buffer.place == Place::kBoth;
    return (unseen || demand_.reach != Reach::kUnseen) && pager_.Offload(buffer) &&
           pager_.Evict(buffer);
  }

  // Unless the user has set a limit, activations take at most half of what is left on the host.
  bool HostIsRoomy(const Buffer& buffer) const {
    const int64_t fleeting_bytes = pager_.fleeting_home_bytes();
    return host_.limited_by_user || buffer.home != nullptr ||
           fleeting_bytes + buffer.bytes + pager_.heap().usage().used_bytes <= host_.limit_bytes;
  }

  void EvictSaved(int64_t used_before) {
    const auto due = [&](Candidate& each) {
      return each.idle && each.buffer->last_use < used_before;
    };
    const auto swap = [&](Candidate& each) { return HostIsRoomy(*each.buffer) && Swap(each); };
    int64_t stretch_bytes =
        std::min(kStretch * largest_bytes_, std::max(idle_bytes_, 2 * largest_bytes_));
    Pass([&](Candidate& each) {
      if (!due(each)) return false;
      const bool swaps_first = demand_.prefer == Method::kSwap || each.buffer->home != nullptr;
      return (swaps_first && swap(each)) || (IsLeaf(each) && Recompute(each, stretch_bytes)) ||
             swap(each);
    });
    // Longer stretches pay only while they are smaller than the checkpoints that they replace.
    while (demand_.may_recompute && freed_bytes_ < demand_.bytes &&
           2 * stretch_bytes < idle_bytes_ - freed_bytes_) {
      stretch_bytes *= 2;
      Pass([&](Candidate& each) {
        return due(each) && IsLeaf(each) && Recompute(each, stretch_bytes);
      });
    }
  }

  // First what nobody has ever had the address of, as someone may have kept it past its step. Such
  // buffers come last unless they leave the others too little room.
  void PageOut() {
    const int64_t recent = pager_.clock() - kRecentUses;
    const auto worthwhile = [&](const Buffer& buffer) { return buffer.bytes >= least_bytes_; };
    Pass([&](Candidate& each) {
      const Buffer& buffer = *each.buffer;
      return !buffer.exposed && buffer.last_use < recent && worthwhile(buffer) && Swap(each);
    });
    if (!demand_.pages && exposed_bytes_ < resident_bytes_ / 4 * 3) {
      Pass([&](Candidate& each) { return (each.idle || !each.buffer->exposed) && Swap(each); });
    }
    Pass([&](Candidate& each) { return worthwhile(*each.buffer) && Swap(each); });
  }

  Pager& pager_;
  Lineage& lineage_;
  const Demand& demand_;
  HostHeap::Usage host_;
  int64_t least_bytes_ = pager_.least_paged_bytes();
  std::vector<Candidate> candidates_;
  int64_t largest_bytes_ = 0;
  int64_t idle_bytes_ = 0;
  int64_t exposed_bytes_ = 0;
  int64_t resident_bytes_ = 0;
  int64_t freed_bytes_ = 0;
  int evictions_ = 0;
};

}  // namespace

int EvictOnDemand(Pager& pager, Lineage& lineage, const Demand& demand) {
  return Eviction(pager, lineage, demand).Run();
}

int ClearHostOnDemand(Pager& pager, Lineage& lineage, int64_t bytes,
                      absl::FunctionRef<bool()> enough) {
  const HostHeap::Usage host = pager.heap().usage();
  if (host.used_bytes - pager.fleeting_home_bytes() + bytes > host.limit_bytes) return 0;
  std::vector<TrackedPtr> values;
  for (const BufferPtr& buffer : pager.All()) {
    TrackedPtr value = buffer->place == Place::kHome ? lineage.Of(*buffer) : nullptr;
    if (value && value->recipe && Lineage::Idle(*value)) values.push_back(std::move(value));
  }
  std::ranges::sort(values, {}, [](const TrackedPtr& value) { return value->recipe->sequence; });
  int drops = 0;
  for (int64_t stretch = kStretch; stretch < kStretch << kMostDoublings; stretch *= 2) {
    for (const TrackedPtr& value : values) {
      if (!lineage.Drop(*value, {.bytes = stretch * value->bytes, .reruns = kMaxReruns})) continue;
      ++drops;
      if (enough()) return drops;
    }
  }
  return drops;
}

}  // namespace lowtide::core
