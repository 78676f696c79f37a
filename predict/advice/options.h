// What advice is asked for.

#ifndef LOWTIDE_PREDICT_ADVICE_OPTIONS_H_
#define LOWTIDE_PREDICT_ADVICE_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "predict/advice/whole_steps.h"

namespace lowtide::core {

struct AdviceOptions {
  std::vector<int64_t> batches = {4, 8, 12};           // To measure.
  std::optional<int64_t> memory_bytes = std::nullopt;  // By default, the device's.
  // The share of that memory that cannot be used. By default what the budget `auto` leaves of the
  // device's, and nothing of a size that is given.
  std::optional<double> fragmentation = std::nullopt;
  std::optional<int64_t> global_batch = std::nullopt;
  std::vector<int64_t> also_at = {};  // Batch sizes to list besides its own choice of them.
  std::string machine = {};
  std::vector<MeasuredMethod> measured = {};

  // None if it depends on the device.
  std::optional<int64_t> BudgetBytes() const;
};

// A size, or "auto" for none.
absl::StatusOr<std::optional<int64_t>> ParseMemory(std::string_view text);
// "8%" or "0.08".
absl::StatusOr<double> ParseFragmentation(std::string_view text);

// Finds what can be found wrong before anything is measured.
absl::Status CheckAdviceOptions(const AdviceOptions& options);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_ADVICE_OPTIONS_H_
