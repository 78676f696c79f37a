// The learned op-latency model: a network that corrects each term of the roofline.

#ifndef LOWTIDE_PREDICT_COST_MODEL_H_
#define LOWTIDE_PREDICT_COST_MODEL_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "predict/cost/card.h"
#include "predict/cost/data_set.h"
#include "predict/cost/network.h"
#include "predict/cost/roofline.h"

namespace lowtide::core::cost {

// The samples of one kind of op that a device gave.
struct Coverage {
  std::string kind;  // From KindOf.
  int64_t samples = 0;
  double most_flops = 0;
  double most_bytes = 0;
};

// Ops that run alike kernels: "16-bit matmul", "32-bit pointwise".
std::string KindOf(const Workload& work);

struct KnownDevice {
  std::string name;
  std::vector<Coverage> coverage;
  Adapter adapter;
};

struct Model {
  Network network;
  std::vector<KnownDevice> devices;

  const KnownDevice* Device(std::string_view name) const;
  // The card's own adapter, if the card gave samples of that kind of op.
  const Adapter* AdapterFor(const Workload& work, const Card& card) const;

  Terms Estimate(const Workload& work, const Card& card, Timing timing,
                 const Adapter* adapter) const;
  double Seconds(const Workload& work, const Card& card, Timing timing) const {
    return Estimate(work, card, timing, AdapterFor(work, card)).Total();
  }
};

// Multiplies each term by the exponential of the network's output for it.
Terms Correct(Terms terms, std::span<const float> outputs);

// With no path, the model that ships with Lowtide.
absl::StatusOr<Model> LoadModel(const std::string& path = "");
absl::Status SaveModel(const Model& model, const std::string& path);

// The text of predict/cost/data/model.json.
std::string_view ShippedModel();

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_MODEL_H_
