// The same step at another batch size, worked out from one profile.

#ifndef LOWTIDE_PREDICT_SCALE_TRACING_H_
#define LOWTIDE_PREDICT_SCALE_TRACING_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "graph/profile.h"

namespace lowtide::core {

// The first size of the step's largest input.
absl::StatusOr<int64_t> GuessBatch(const Graph& graph);

// Its graph with the shapes, arguments and memory figures that batch size `to` would give, where it
// was measured at `from`. Times stay as they are. One profile cannot show what grows with the
// batch, so that is traced from the inputs.
absl::StatusOr<Graph> Rebatch(const Profile& profile, int64_t from, int64_t to);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_SCALE_TRACING_H_
