// The small steps that advice is worked out from.

#ifndef LOWTIDE_PREDICT_ADVICE_PROBES_H_
#define LOWTIDE_PREDICT_ADVICE_PROBES_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/profile.h"
#include "predict/scale/scaler.h"

namespace lowtide::core {

inline constexpr int64_t kMostBatch = int64_t{1} << 30;

// "4,8,12", "4, 8, 12", "4 8 12" or "[4, 8, 12]".
absl::StatusOr<std::vector<int64_t>> ParseBatches(std::string_view text);

absl::Status CheckBatch(int64_t batch);

// Fails unless they are enough to predict from.
absl::Status CheckProbeBatches(std::vector<int64_t> batches);

// Profiles a step. Fails with ResourceExhausted if the device runs out of memory.
using Prober = std::function<absl::StatusOr<Profile>(int64_t batch)>;

// Measures `batches`, from the smallest up. Once one does not fit the device or the budget, even
// with evictions, it halves them until they are below that one. Gives two or more, in order.
absl::StatusOr<std::vector<Probe>> TakeProbes(std::vector<int64_t> batches,
                                              std::optional<int64_t> budget_bytes,
                                              const Prober& measure);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_ADVICE_PROBES_H_
