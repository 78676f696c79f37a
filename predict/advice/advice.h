// Which batch size and which method to train with, as plain data; see docs/advice.md.

#ifndef LOWTIDE_PREDICT_ADVICE_ADVICE_H_
#define LOWTIDE_PREDICT_ADVICE_ADVICE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/plan.h"

namespace lowtide::core {

inline constexpr const char* kNoMethod = "none";

struct PlannedMethod {
  const char* name;
  Strategy strategy;
};
inline constexpr std::array kPlannedMethods = {PlannedMethod{"recompute", Strategy::kRecompute},
                                               PlannedMethod{"swap", Strategy::kSwap},
                                               PlannedMethod{"both", Strategy::kBest}};

// One method at one batch size.
struct Estimate {
  int64_t batch = 0;
  // Batches for each optimizer step. The time is that of them all.
  int64_t accumulation_steps = 1;
  int64_t peak_bytes = 0;
  double step_seconds = 0;
  double throughput = 0;  // accumulation_steps * batch^throughput_power / step_seconds
  bool fits = false;
};

// Papaya's model of a method: memory = alpha x + beta and time = gamma x + delta at batch size x.
struct Lines {
  double alpha_bytes = 0;
  double beta_bytes = 0;
  double gamma_seconds = 0;
  double delta_seconds = 0;
};

struct MethodAdvice {
  std::string name;
  bool user_measured = false;
  int64_t largest_batch = 0;            // 0 if none fits.
  std::optional<Estimate> best;         // The smallest batch that is about as fast as any.
  std::optional<Estimate> accumulated;  // The same among the ways to make up the global batch.
  std::optional<Lines> lines;           // None if it fits no larger batch than with no method.
  std::optional<double> papaya_score;   // In bytes a second. None if it costs no time.
  bool above_papaya_point = false;
  std::vector<Estimate> estimates;  // In order of batch size.
};

struct Advice {
  std::string model;
  std::string machine;  // The user's tag, or else the device's name.
  std::string device;
  std::string torch_version;
  std::vector<int64_t> measured_batches;
  int32_t throughput_power = 1;  // 2 or 3 if the batch size is the side of a square or a cube.
  std::optional<int64_t> global_batch;

  int64_t memory_bytes = 0;
  double fragmentation = 0;
  int64_t budget_bytes = 0;  // What fragmentation leaves of the memory.

  std::string best_method;
  Estimate best;
  std::optional<double> papaya_point;  // In bytes a second. None if a step has no fixed time.
  std::vector<MethodAdvice> methods;   // kNoMethod is first.
  std::vector<std::string> notes;      // Reasons to trust it less, a sentence or two each.
};

// The error lists the methods that there are.
absl::StatusOr<const MethodAdvice*> FindMethod(const Advice& advice, const std::string& name);

Estimate MakeEstimate(const Advice& advice, int64_t batch, int64_t peak_bytes, double step_seconds,
                      int64_t accumulation_steps = 1);

// From the method's estimates on either side. Fails outside their range.
absl::StatusOr<Estimate> Interpolate(const Advice& advice, const std::string& method,
                                     int64_t batch);

std::string AdviceJson(const Advice& advice);
absl::StatusOr<Advice> LoadAdvice(const std::string& path);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_ADVICE_ADVICE_H_
