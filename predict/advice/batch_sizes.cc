#include "predict/advice/batch_sizes.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/status.h"
#include "predict/scale/growth.h"

namespace lowtide::core {

int64_t BatchSizes::Below(double size) const {
  const auto whole = static_cast<int64_t>(
      std::clamp(size, static_cast<double>(first_), static_cast<double>(kMostBatch)));
  return whole - (whole - first_) % stride_;
}

std::vector<int64_t> BatchSizes::Round(int64_t most) const {
  std::vector<int64_t> sizes;
  for (int64_t power = 1; power <= most; power *= 2) {
    for (const int64_t size : {power, power + power / 2}) {
      if (size <= most) sizes.push_back(Below(static_cast<double>(size)));
    }
  }
  return sizes;
}

std::vector<int64_t> BatchSizes::Between(int64_t low, int64_t high) const {
  std::vector<int64_t> sizes;
  const auto from = static_cast<double>(std::max(low, first_));
  for (const double share : {0.08, 0.2, 0.4, 0.7}) {
    const int64_t size = Below(std::ceil(from * std::pow(static_cast<double>(high) / from, share)));
    if (size > low && size < high) sizes.push_back(size);
  }
  if (high > low) sizes.push_back(high);
  return sizes;
}

// Each try may be a run of the planner. The peak is close to a line, so secants take few of them.
absl::StatusOr<int64_t> BatchSizes::Largest(const Forecast& forecast, int64_t budget_bytes,
                                            int64_t fitting, double tolerance) const {
  constexpr int kMostSecants = 16;
  constexpr double kMostLeap = 16;
  const auto budget = static_cast<double>(budget_bytes);
  const int64_t most = Below(static_cast<double>(forecast.reach()));
  int64_t low = fitting;
  int64_t high = most + stride_;  // Does not fit.
  std::optional<Sample> before;
  int64_t size = std::min(Below(2 * static_cast<double>(fitting)), most);
  for (int tries = 0;; ++tries) {
    LOWTIDE_ASSIGN_OR_RETURN(const int64_t peak_bytes, forecast.LowestPeak(size));
    (peak_bytes <= budget_bytes ? low : high) = size;
    const int64_t gap =
        stride_ *
        std::max<int64_t>(std::llround(tolerance * static_cast<double>(low)) / stride_, 1);
    const bool full = low == size && static_cast<double>(peak_bytes) > (1 - tolerance / 2) * budget;
    if (low == 0 || high - low <= gap || full) return low;

    const Sample now{static_cast<double>(size), static_cast<double>(peak_bytes)};
    double guess = static_cast<double>(low + high) / 2;
    if (before && before->amount != now.amount && tries < kMostSecants) {
      guess =
          std::lerp(now.size, before->size, (budget - now.amount) / (before->amount - now.amount));
    }
    guess = std::min(guess, kMostLeap * static_cast<double>(low));
    size = std::max(std::min(Below(guess), high - gap), std::min(low + gap, high - stride_));
    before = now;
  }
}

std::vector<int64_t> Divisors(int64_t number) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor != 0) continue;
    divisors.push_back(divisor);
    if (divisor * divisor < number) divisors.push_back(number / divisor);
  }
  std::ranges::sort(divisors);
  return divisors;
}

}  // namespace lowtide::core
