// A profile for another device or batch size, from one that was measured.

#ifndef LOWTIDE_PREDICT_PREDICT_H_
#define LOWTIDE_PREDICT_PREDICT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "graph/profile.h"
#include "predict/cost/card.h"
#include "predict/cost/model.h"

namespace lowtide::core::cost {

struct Target {
  std::string device;      // Empty for the profile's own.
  int64_t batch = 0;       // 0 for the profile's own.
  int64_t from_batch = 0;  // The profile's own; 0 to take it from its inputs.
  double host_speed = 1;   // How many times as fast the host launches ops there.
};

// Each op keeps its measured time, moved by what the model says of the two settings, so that the
// model's own error on it cancels. The step is then replayed. The result has `prediction` set.
absl::StatusOr<Profile> Predict(const Profile& measured, const Target& target, const Model& model,
                                const Cards& cards);

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_PREDICT_H_
