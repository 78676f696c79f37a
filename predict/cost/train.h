// Fits the cost model. The same data and settings give the same weights.

#ifndef LOWTIDE_PREDICT_COST_TRAIN_H_
#define LOWTIDE_PREDICT_COST_TRAIN_H_

#include <cstdint>

#include "predict/cost/data_set.h"
#include "predict/cost/model.h"

namespace lowtide::core::cost {

struct Settings {
  int64_t width = 64;  // Of each hidden layer.
  int64_t epochs = 30;
  double learning_rate = 0.004;
  int64_t seed = 0;
};

// `data` must have samples.
Model Train(const DataSet& data, const Settings& settings);

// Fits an adapter for each device in `data`, starting from any that it has. The shared network
// stays as it is, and with it what the model says of other devices.
Model Adapt(Model model, const DataSet& data);

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_TRAIN_H_
