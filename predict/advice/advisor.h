// Works out advice from probes.

#ifndef LOWTIDE_PREDICT_ADVICE_ADVISOR_H_
#define LOWTIDE_PREDICT_ADVICE_ADVISOR_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "predict/advice/advice.h"
#include "predict/advice/forecast.h"
#include "predict/advice/options.h"
#include "predict/advice/probes.h"

namespace lowtide::core {

class Advisor {
 public:
  // Measures, then predicts. Fails with ResourceExhausted if no batch fits under any method.
  static absl::StatusOr<Advisor> Create(const Prober& measure, const AdviceOptions& options);

  // One that can only interpolate.
  explicit Advisor(Advice advice) : advice_(std::move(advice)) {}

  const Advice& advice() const { return advice_; }

  absl::StatusOr<Estimate> Predict(const std::string& method, int64_t batch) const;

 private:
  Advice advice_;
  std::vector<std::shared_ptr<const Forecast>> forecasts_;  // For each of the advice's methods.
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_ADVICE_ADVISOR_H_
