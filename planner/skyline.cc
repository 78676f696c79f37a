#include "planner/skyline.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

namespace lowtide::core {

Skyline::Skyline(const std::vector<int64_t>& levels)
    : size_(static_cast<Slot>(levels.size())),
      leaves_(static_cast<Slot>(std::bit_ceil(levels.size()))),
      nodes_(2 * static_cast<size_t>(leaves_)) {
  for (size_t i = 0; i < levels.size(); ++i) Raise(leaves_ + i, 1, levels[i]);
  for (size_t node = leaves_ - 1; node > 0; --node) {
    Gather(node, leaves_ / static_cast<Slot>(std::bit_floor(node)));
  }
}

void Skyline::Raise(size_t node, Slot width, int64_t bytes) {
  Node& raised = nodes_[node];
  raised.added += bytes;
  raised.least += bytes;
  raised.most += bytes;
  raised.sum += static_cast<double>(bytes) * width;
}

void Skyline::Gather(size_t node, Slot width) {
  Node& parent = nodes_[node];
  const Node& left = nodes_[2 * node];
  const Node& right = nodes_[2 * node + 1];
  parent.least = std::min(left.least, right.least) + parent.added;
  parent.most = std::max(left.most, right.most) + parent.added;
  parent.sum = left.sum + right.sum + static_cast<double>(parent.added) * width;
}

void Skyline::Add(Range range, int64_t bytes) {
  if (range.empty() || bytes == 0) return;
  size_t first = leaves_ + range.begin;
  size_t last = leaves_ + range.end - 1;
  Slot width = 1;
  for (size_t begin = first, end = last + 1; begin < end; begin /= 2, end /= 2, width *= 2) {
    if (begin % 2 == 1) Raise(begin++, width, bytes);
    if (end % 2 == 1) Raise(--end, width, bytes);
  }
  for (width = 2; first > 1; width *= 2) {
    first /= 2;
    last /= 2;
    Gather(first, width);
    if (last != first) Gather(last, width);
  }
}

std::vector<int64_t> Skyline::Levels() const {
  std::vector<int64_t> added(nodes_.size());
  for (size_t node = 1; node < nodes_.size(); ++node) {
    added[node] = added[node / 2] + nodes_[node].added;
  }
  return {added.begin() + leaves_, added.begin() + leaves_ + size_};
}

int64_t Skyline::Most(size_t node, Range covered, Range range) const {
  if (range.begin <= covered.begin && covered.end <= range.end) return nodes_[node].most;
  const Slot middle = std::midpoint(covered.begin, covered.end);
  int64_t most = std::numeric_limits<int64_t>::min();
  if (range.begin < middle) most = Most(2 * node, {covered.begin, middle}, range);
  if (range.end > middle) most = std::max(most, Most(2 * node + 1, {middle, covered.end}, range));
  return most + nodes_[node].added;
}

Excess Skyline::Above(int64_t limit, Range range) const {
  Excess excess;
  if (peak() > limit && !range.empty()) Measure(1, {0, leaves_}, limit, range, excess);
  return excess;
}

void Skyline::Measure(size_t node, Range covered, int64_t limit, Range range,
                      Excess& excess) const {
  ++visits_;
  const Node& here = nodes_[node];
  const Slot width = covered.end - covered.begin;
  if (here.least > limit && range.begin <= covered.begin && covered.end <= range.end) {
    excess.slots += width;
    excess.byte_slots += here.sum - static_cast<double>(limit) * width;
    return;
  }
  const Slot middle = covered.begin + width / 2;
  limit -= here.added;
  if (range.begin < middle && nodes_[2 * node].most > limit) {
    Measure(2 * node, {covered.begin, middle}, limit, range, excess);
  }
  if (range.end > middle && nodes_[2 * node + 1].most > limit) {
    Measure(2 * node + 1, {middle, covered.end}, limit, range, excess);
  }
}

}  // namespace lowtide::core
