// How far the cost model is from measured times, beside the plain roofline.

#ifndef LOWTIDE_PREDICT_COST_EVALUATE_H_
#define LOWTIDE_PREDICT_COST_EVALUATE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "predict/cost/data_set.h"
#include "predict/cost/model.h"
#include "predict/cost/train.h"

namespace lowtide::core::cost {

// Mean absolute percentage errors.
struct Error {
  int64_t samples = 0;
  double model_sum = 0;
  double roofline_sum = 0;

  double percent() const { return 100 * model_sum / static_cast<double>(samples); }
  double roofline_percent() const { return 100 * roofline_sum / static_cast<double>(samples); }
};

struct Errors {
  Error all;
  std::map<std::string, Error> by_op;
  std::map<std::string, Error> by_device;

  void Add(const Model& model, const DataSet& data);
};

struct Fitted {
  Model model;
  Settings settings;
  Errors errors;  // On the shapes that were held out; there may be none in a small data set.
};

// Each of these leaves out Sample::held_out(), unless that would leave nothing.
Fitted TrainAndTest(const DataSet& data, const Settings& settings);
Fitted AdaptAndTest(const Model& model, const DataSet& data);

// Tries widths and learning rates around `settings`, and trains with the best. They are compared on
// a second tenth of the shapes, so the error that is reported has had no part in the choice.
absl::StatusOr<Fitted> Search(const DataSet& data, const Settings& settings);

struct UnseenDevices {
  Errors unseen;
  Errors adapted;  // After adapting to some samples of the device, on its others.
};

// Trains without each device in turn, and tests on it.
absl::StatusOr<UnseenDevices> LeaveDevicesOut(const DataSet& data, const Settings& settings,
                                              int64_t adapt_samples);

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_EVALUATE_H_
