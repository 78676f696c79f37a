// What a step costs under one method, at any batch size.

#ifndef LOWTIDE_PREDICT_ADVICE_FORECAST_H_
#define LOWTIDE_PREDICT_ADVICE_FORECAST_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "planner/planner.h"
#include "predict/advice/probes.h"
#include "predict/scale/scaler.h"

namespace lowtide::core {

struct StepCost {
  int64_t peak_bytes = 0;
  double seconds = 0;
};

class Forecast {
 public:
  virtual ~Forecast() = default;

  // One optimizer step, made of `steps` batches whose gradients add up.
  virtual absl::StatusOr<StepCost> At(int64_t batch, int64_t steps) const = 0;

  // The least that a step can be made to take. It does not fall as the batch grows.
  virtual absl::StatusOr<int64_t> LowestPeak(int64_t batch) const;

  // Beyond this, it has nothing to go on.
  virtual int64_t reach() const { return kMostBatch; }
};

// The scaled step as plain PyTorch runs it.
std::unique_ptr<Forecast> PlainForecast(std::shared_ptr<const Scaler> scaler);

// The scaled step under the plan for `options`, which evicts only as much as the budget needs.
std::unique_ptr<Forecast> PlannedForecast(std::shared_ptr<const Scaler> scaler,
                                          const PlanOptions& options);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_ADVICE_FORECAST_H_
