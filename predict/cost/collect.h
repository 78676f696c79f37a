// Turns what Lowtide has measured into rows of a data set.

#ifndef LOWTIDE_PREDICT_COST_COLLECT_H_
#define LOWTIDE_PREDICT_COST_COLLECT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "predict/cost/data_set.h"

namespace lowtide::core::cost {

// Each file is a profile, an op cache or a CSV data set, told apart by what it holds. The calls of
// one shape in a profile or a cache become one row, with their median time.
absl::StatusOr<std::vector<Measurement>> Collect(const std::vector<std::string>& paths,
                                                 const Cards& cards);

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_COLLECT_H_
