// Sizes, budgets and times as people write and read them.

#ifndef LOWTIDE_BASE_UNITS_H_
#define LOWTIDE_BASE_UNITS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lowtide::core {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

// The most bytes that PyTorch may have allocated on the device at any moment of a step.
struct BudgetSpec {
  enum class Form : uint8_t {
    kBytes,
    kFraction,  // Of the unplanned peak.
    kAuto,      // What the device allows, with room for fragmentation.
  };
  Form form = Form::kAuto;
  int64_t bytes = 0;
  double fraction = 0;

  int64_t Resolve(int64_t unplanned_peak_bytes, int64_t capacity_bytes) const;
};

// "20GiB", "20 gb", "1.5e9", "0".
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

// A size, "50%" or "auto".
absl::StatusOr<BudgetSpec> ParseBudget(std::string_view text);

// "50us", in seconds.
absl::StatusOr<double> ParseLatency(const std::string& text);

// "10GB/s" or "100 Gbit/s", in bytes a second.
absl::StatusOr<double> ParseBandwidth(const std::string& text);

// Rounded up, so that the figure works as a budget.
std::string FormatAtLeast(int64_t bytes);

std::string FormatBytes(int64_t bytes);     // "5.21 GiB"
std::string FormatSeconds(double seconds);  // "142 ms"

}  // namespace lowtide::core

#endif  // LOWTIDE_BASE_UNITS_H_
