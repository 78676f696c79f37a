// Forecasts from the peaks and times of whole steps, where there are no ops to scale.

#ifndef LOWTIDE_PREDICT_ADVICE_WHOLE_STEPS_H_
#define LOWTIDE_PREDICT_ADVICE_WHOLE_STEPS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "predict/advice/forecast.h"

namespace lowtide::core {

// A method of the user's own, such as checkpointing or mixed precision.
struct MeasuredMethod {
  std::string name;
  std::map<int64_t, StepCost> steps;  // By batch size; two or more.
};

// Carries the measured steps on. `plain`, which must outlive the result, is the same model with no
// method; `scaler` tells how its tensors grow, and `probe` is a step of it. Adds to `notes` where
// the steps do not show their growth.
std::unique_ptr<Forecast> MeasuredForecast(const MeasuredMethod& method, const Forecast& plain,
                                           const GraphScaler& scaler, const Profile& probe,
                                           std::vector<std::string>& notes);

// For a step whose ops multiply: curves through the probes, and with `options`, through their
// lowest plans too. A budget between the two costs its share of the difference in time.
absl::StatusOr<std::unique_ptr<Forecast>> LoopForecast(std::span<const Probe> probes,
                                                       const std::optional<PlanOptions>& options);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_ADVICE_WHOLE_STEPS_H_
