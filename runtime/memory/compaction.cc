#include "runtime/memory/compaction.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <set>
#include <utility>
#include <vector>

namespace lowtide::core {
namespace {

using State = Extent::State;

// Costs are in bytes copied within the device.
constexpr int64_t kLinkTimes = 50;

int64_t CostOf(const Extent& extent) {
  if (extent.state == State::kFree) return 0;
  return extent.bytes * (extent.state == State::kCopying ? kLinkTimes : 1);
}

struct Candidate {
  int64_t cost;  // If its blocks all fit elsewhere.
  std::span<const Extent> extents;
};

// From each extent on, the fewest that are enough.
std::vector<Candidate> Candidates(std::span<const Extent> extents, int64_t bytes) {
  std::vector<Candidate> candidates;
  size_t first = 0;
  int64_t cost = 0;
  for (size_t last = 0; last < extents.size(); ++last) {
    const Extent& extent = extents[last];
    if (last > 0 && extents[last - 1].end() != extent.begin) first = last, cost = 0;
    cost += CostOf(extent);
    if (extent.state == State::kFixed) first = last + 1, cost = 0;
    for (; first <= last && extent.end() - extents[first].begin >= bytes; ++first) {
      candidates.push_back({cost, extents.subspan(first, last + 1 - first)});
      cost -= CostOf(extents[first]);
    }
  }
  return candidates;
}

// Of the blocks that find no room. They are placed as PyTorch would, the largest first: each in the
// smallest gap that holds it.
int64_t OverflowBytes(std::span<const Extent> clearing, std::multiset<int64_t> gaps) {
  std::vector<int64_t> blocks;
  for (const Extent& extent : clearing) {
    if (extent.state == State::kFree) {
      gaps.erase(gaps.find(extent.bytes));
    } else {
      blocks.push_back(extent.bytes);
    }
  }
  std::ranges::sort(blocks, std::greater());
  int64_t overflow_bytes = 0;
  for (const int64_t bytes : blocks) {
    const auto gap = gaps.lower_bound(bytes);
    if (gap == gaps.end()) {
      overflow_bytes += bytes;
      continue;
    }
    auto rest = gaps.extract(gap);
    rest.value() -= bytes;
    gaps.insert(std::move(rest));
  }
  return overflow_bytes;
}

}  // namespace

std::span<const Extent> ChooseClearing(std::span<const Extent> extents, int64_t bytes) {
  std::multiset<int64_t> gaps;
  for (const Extent& extent : extents) {
    if (extent.state == State::kFree) gaps.insert(extent.bytes);
  }
  std::vector<Candidate> candidates = Candidates(extents, bytes);
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  Candidate best{std::numeric_limits<int64_t>::max(), {}};
  for (Candidate candidate : candidates) {
    if (candidate.cost >= best.cost) break;
    candidate.cost += 2 * kLinkTimes * OverflowBytes(candidate.extents, gaps);
    if (candidate.cost < best.cost) best = candidate;
  }
  return best.extents;
}

}  // namespace lowtide::core
