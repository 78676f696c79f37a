#include "predict/cost/model.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace lowtide::core::cost {

std::string KindOf(const Workload& work) {
  constexpr std::array<const char*, kFamilies> kNames = {"matmul",    "convolution", "attention",
                                                         "pointwise", "row-wise",    "other"};
  const bool tf32 = work.precision == Precision::kTf32 && work.family() == Family::kMatmul;
  return absl::StrCat(tf32 ? "TF32 " : absl::StrCat(8 * work.element_bytes, "-bit "),
                      kNames[static_cast<size_t>(work.family())]);
}

const KnownDevice* Model::Device(std::string_view name) const {
  const auto found = std::ranges::find(devices, name, &KnownDevice::name);
  return found == devices.end() ? nullptr : &*found;
}

const Adapter* Model::AdapterFor(const Workload& work, const Card& card) const {
  const KnownDevice* device = Device(card.name);
  if (device == nullptr) return nullptr;
  return std::ranges::count(device->coverage, KindOf(work), &Coverage::kind) > 0 ? &device->adapter
                                                                                 : nullptr;
}

Terms Model::Estimate(const Workload& work, const Card& card, Timing timing,
                      const Adapter* adapter) const {
  Pass pass;
  return Correct(NominalTerms(work, card, timing),
                 pass.Forward(network, adapter, Features(work, card)));
}

Terms Correct(Terms terms, std::span<const float> outputs) {
  constexpr float kMostLog = 12;  // Whatever the weights, times stay finite and above zero.
  for (size_t i = 0; i < Terms::kCount; ++i) {
    terms.seconds[i] *= std::exp(std::fmin(std::fmax(outputs[i], -kMostLog), kMostLog));
  }
  return terms;
}

}  // namespace lowtide::core::cost
