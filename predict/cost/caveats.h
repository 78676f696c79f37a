// Says where a prediction goes beyond what the cost model has seen.

#ifndef LOWTIDE_PREDICT_COST_CAVEATS_H_
#define LOWTIDE_PREDICT_COST_CAVEATS_H_

#include <map>
#include <string>
#include <vector>

#include "predict/cost/card.h"
#include "predict/cost/model.h"
#include "predict/cost/workload.h"

namespace lowtide::core::cost {

// Adds up the predicted time that each doubt touches.
class Caveats {
 public:
  Caveats(const Model& model, const Card& card) : model_(model), card_(card) {}

  void Add(const Workload& work, double seconds);

  // A sentence for each that touches a twentieth of the time or more.
  std::vector<std::string> Sentences() const;

 private:
  const Model& model_;
  const Card& card_;
  double seconds_ = 0;
  std::map<std::string, double> doubts_;
};

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_CAVEATS_H_
