// Bytes in use at each slot. Changing a range and asking about one both take logarithmic time.

#ifndef LOWTIDE_PLANNER_SKYLINE_H_
#define LOWTIDE_PLANNER_SKYLINE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "planner/step.h"

namespace lowtide::core {

// What lies above a limit.
struct Excess {
  int64_t slots = 0;
  double byte_slots = 0;  // The area.
};

class Skyline {
 public:
  explicit Skyline(const std::vector<int64_t>& levels);

  void Add(Range range, int64_t bytes);

  int64_t peak() const { return nodes_[1].most; }
  int64_t Most(Range range) const { return Most(1, {0, leaves_}, range); }
  std::vector<int64_t> Levels() const;
  // Also takes time for each place where the skyline crosses `limit`.
  Excess Above(int64_t limit, Range range) const;
  Excess Above(int64_t limit) const { return Above(limit, {0, leaves_}); }

  // The nodes that Above has looked at so far.
  int64_t visits() const { return visits_; }

 private:
  // A node's figures include its own `added`, but not that of its ancestors.
  struct Node {
    int64_t added = 0;
    int64_t least = 0;
    int64_t most = 0;
    double sum = 0;
  };

  void Raise(size_t node, Slot width, int64_t bytes);
  void Gather(size_t node, Slot width);
  int64_t Most(size_t node, Range covered, Range range) const;
  void Measure(size_t node, Range covered, int64_t limit, Range range, Excess& excess) const;

  mutable int64_t visits_ = 0;
  Slot size_;
  Slot leaves_;
  std::vector<Node> nodes_;  // A complete binary tree, with the root at 1.
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_SKYLINE_H_
