// The batch sizes that a step can take, and searches among them.

#ifndef LOWTIDE_PREDICT_ADVICE_BATCH_SIZES_H_
#define LOWTIDE_PREDICT_ADVICE_BATCH_SIZES_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "predict/advice/forecast.h"

namespace lowtide::core {

// Those that differ from `known` by a multiple of `stride`, as a patch's side may have to.
class BatchSizes {
 public:
  BatchSizes(int64_t known, int64_t stride) : first_((known - 1) % stride + 1), stride_(stride) {}

  int64_t first() const { return first_; }
  // The largest that is at most `size`; the first if there is none.
  int64_t Below(double size) const;

  // 1, 2, 3, 4, 6, 8, 12, 16 and so on, up to `most`.
  std::vector<int64_t> Round(int64_t most) const;

  // A few above `low` and up to `high`, closer together near `low`.
  std::vector<int64_t> Between(int64_t low, int64_t high) const;

  // The largest whose lowest peak is inside the budget, to within the share `tolerance`; 0 if there
  // is none. `fitting` is one that is known to fit, or 0.
  absl::StatusOr<int64_t> Largest(const Forecast& forecast, int64_t budget_bytes, int64_t fitting,
                                  double tolerance) const;

 private:
  int64_t first_;
  int64_t stride_;
};

// In rising order.
std::vector<int64_t> Divisors(int64_t number);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_ADVICE_BATCH_SIZES_H_
