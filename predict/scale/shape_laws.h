// How the dimensions of a step's tensors grow. Thousands of tensors share a few dozen laws.

#ifndef LOWTIDE_PREDICT_SCALE_SHAPE_LAWS_H_
#define LOWTIDE_PREDICT_SCALE_SHAPE_LAWS_H_

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "predict/scale/growth.h"

namespace lowtide::core {

class ShapeLaws {
 public:
  using Shape = std::vector<int32_t>;  // The number of each dimension's law.

  struct Seen {
    double batch = 0;
    std::vector<int64_t> sizes;
  };

  // From one tensor in one or more probes, in order. One that was seen only once borrows from the
  // dimensions of the same extent that were fitted before it.
  Shape Fit(std::vector<Seen> seen);

  std::vector<int64_t> At(const Shape& shape, int64_t batch) const;
  int Degree(const Shape& shape) const;
  bool IsExact(const Shape& shape) const;

  // The least change of the batch size that changes every dimension by a whole number.
  int64_t stride() const { return stride_; }

 private:
  struct Law {
    Growth growth;
    bool exact = true;
  };

  int32_t FitDimension(std::span<const Sample> samples);

  std::vector<Law> laws_;
  absl::flat_hash_map<std::vector<std::pair<double, double>>, int32_t> by_samples_;
  absl::flat_hash_map<int64_t, int32_t> growing_by_extent_;
  absl::flat_hash_set<int64_t> fixed_extents_;
  int64_t stride_ = 1;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_SCALE_SHAPE_LAWS_H_
