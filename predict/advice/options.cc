#include "predict/advice/options.h"

#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/numbers.h"
#include "base/status.h"
#include "base/units.h"
#include "predict/advice/advice.h"

namespace lowtide::core {
namespace {

bool IsFragmentation(double share) { return share >= 0 && share < 1; }

absl::Status RefuseFragmentation(const std::string& text) {
  return absl::InvalidArgumentError(absl::StrCat(
      "'", text, "' is not a fragmentation ratio. Write the share of memory that cannot be used, ",
      "below 1, such as 0.08 or 8%."));
}

}  // namespace

std::optional<int64_t> AdviceOptions::BudgetBytes() const {
  if (!memory_bytes) return std::nullopt;
  const double lost = std::ceil(fragmentation.value_or(0) * static_cast<double>(*memory_bytes));
  return *memory_bytes - static_cast<int64_t>(lost);
}

absl::StatusOr<std::optional<int64_t>> ParseMemory(std::string_view text) {
  LOWTIDE_ASSIGN_OR_RETURN(const BudgetSpec budget, ParseBudget(text));
  if (budget.form == BudgetSpec::Form::kAuto) return std::nullopt;
  if (budget.form == BudgetSpec::Form::kBytes) return budget.bytes;
  return absl::InvalidArgumentError(
      "A percentage is a share of one step's peak, and each batch size has another. For advice, "
      "write a size such as 20GiB, or auto.");
}

absl::StatusOr<double> ParseFragmentation(std::string_view text) {
  const std::string tidy = Tidy(text);
  const bool percent = tidy.ends_with('%');
  const double share = ParseNumber(tidy.substr(0, tidy.size() - (percent ? 1 : 0))).value_or(-1) /
                       (percent ? 100 : 1);
  if (IsFragmentation(share)) return share;
  return RefuseFragmentation(std::string(text.substr(0, 80)));
}

absl::Status CheckAdviceOptions(const AdviceOptions& options) {
  LOWTIDE_RETURN_IF_ERROR(CheckProbeBatches(options.batches));
  LOWTIDE_RETURN_IF_ERROR(CheckBatch(options.global_batch.value_or(1)));
  for (const int64_t batch : options.also_at) LOWTIDE_RETURN_IF_ERROR(CheckBatch(batch));
  if (!IsFragmentation(options.fragmentation.value_or(0))) {
    return RefuseFragmentation(absl::StrCat(*options.fragmentation));
  }
  if (options.memory_bytes >= kMostScaledBytes) {
    return absl::InvalidArgumentError(absl::StrCat("Advice is for budgets below ",
                                                   FormatBytes(kMostScaledBytes),
                                                   ". Give the memory of one device."));
  }
  absl::flat_hash_set<std::string> names = {kNoMethod};
  for (const PlannedMethod& method : kPlannedMethods) names.insert(method.name);
  for (const MeasuredMethod& method : options.measured) {
    if (!names.insert(method.name).second) {
      return absl::InvalidArgumentError(absl::StrCat("There is a method called '", method.name,
                                                     "' already. Give yours another name."));
    }
    std::vector<int64_t> batches;
    batches.reserve(method.steps.size());
    for (const auto& [batch, cost] : method.steps) batches.push_back(batch);
    if (const absl::Status status = CheckProbeBatches(batches); !status.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("The method '", method.name, "' needs more iterations. ", status.message()));
    }
  }
  return absl::OkStatus();
}

}  // namespace lowtide::core
