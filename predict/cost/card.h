// GPUs as their data sheets describe them.

#ifndef LOWTIDE_PREDICT_COST_CARD_H_
#define LOWTIDE_PREDICT_COST_CARD_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "predict/cost/workload.h"

namespace lowtide::core::cost {

struct Card {
  std::string name;               // As the driver gives it.
  std::vector<std::string> also;  // Shorter names.
  int64_t capacity_bytes = 0;     // What is left for PyTorch.
  double bytes_per_second = 0;
  std::array<double, 4> flops_per_second =
      {};  // By Precision, for dense matrices; 0 if it has none.
  double multiprocessors = 0;
  double hertz = 0;
  double cache_bytes = 0;
  double watts = 0;                  // 0 if unknown.
  double link_bytes_per_second = 0;  // Each way; 0 if unknown.

  bool Has(Precision precision) const {
    return flops_per_second[static_cast<size_t>(precision)] > 0;
  }
  // At float32's rate if it has none for `precision`.
  double FlopsPerSecond(Precision precision) const {
    return flops_per_second[static_cast<size_t>(Has(precision) ? precision : Precision::kFloat32)];
  }
};

// A data set puts this before the name of a CPU.
inline constexpr std::string_view kCpuPrefix = "CPU: ";

class Cards {
 public:
  // Those that ship with Lowtide, and those in each of the CSV files, which go first.
  static absl::StatusOr<Cards> Load(const std::vector<std::string>& paths = {});

  // Ignores case, punctuation and brand names. The error lists the cards and says how to add one.
  absl::StatusOr<Card> Find(std::string_view name) const;

 private:
  std::vector<Card> cards_;
};

// The text of predict/cost/data/cards.csv.
std::string_view ShippedCards();

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_CARD_H_
