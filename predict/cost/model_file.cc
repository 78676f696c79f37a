// LoadModel and SaveModel; see docs/formats.md.

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "graph/records.h"
#include "predict/cost/model.h"

namespace lowtide::core::cost {

// NOLINTBEGIN(misc-use-internal-linkage): these are found through their records' namespace.
void VisitFields(Is<Layer> auto& layer, auto&& visit) {
  visit("inputs", layer.inputs);
  visit("outputs", layer.outputs);
  visit("weights", layer.weights);
}

void VisitFields(Is<Coverage> auto& coverage, auto&& visit) {
  visit("kind", coverage.kind);
  visit("samples", coverage.samples);
  visit("most_flops", coverage.most_flops);
  visit("most_bytes", coverage.most_bytes);
}

void VisitFields(Is<KnownDevice> auto& device, auto&& visit) {
  visit("name", device.name);
  visit("coverage", device.coverage);
  visit("first", device.adapter.first);
  visit("last", device.adapter.last);
}

void VisitFields(Is<Model> auto& model, auto&& visit) {
  visit("network", model.network);
  visit("devices", model.devices);
}
// NOLINTEND(misc-use-internal-linkage)

namespace {

constexpr FileFormat kModelFormat = {"cost-model", "a cost model", "cost train"};

bool Fits(const Layer& layer, int64_t inputs, int64_t outputs) {
  return layer.inputs == inputs && layer.outputs == outputs && outputs > 0 &&
         std::ssize(layer.weights) == (inputs + 1) * outputs &&
         std::ranges::all_of(layer.weights, [](float weight) { return std::isfinite(weight); });
}

absl::Status CheckModel(const Model& model) {
  const Network& network = model.network;
  if (network.size() < 2) return absl::InvalidArgumentError("network has under two layers");
  int64_t inputs = std::ssize(Features({}, {}));
  for (size_t i = 0; i < network.size(); ++i) {
    const int64_t outputs = i + 1 == network.size() ? int32_t{Terms::kCount} : network[i].outputs;
    if (!Fits(network[i], inputs, outputs)) {
      return absl::InvalidArgumentError(absl::StrCat("network[", i, "] has the wrong size"));
    }
    inputs = outputs;
  }
  for (const KnownDevice& device : model.devices) {
    if (!Fits(device.adapter.first, network.front().inputs, network.front().outputs) ||
        !Fits(device.adapter.last, network.back().inputs, network.back().outputs)) {
      return absl::InvalidArgumentError(
          absl::StrCat(device.name, " has a layer of the wrong size"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Model> LoadModel(const std::string& path) {
  if (!path.empty()) return LoadRecord<Model>(path, kModelFormat, CheckModel);
  auto model = Json::parse(ShippedModel()).get<Model>();
  if (!CheckModel(model).ok()) {
    return absl::InternalError(
        "predict/cost/data/model.json does not fit this build. Train it again.");
  }
  return model;
}

absl::Status SaveModel(const Model& model, const std::string& path) {
  return WriteFile(path, RecordFileText(model, kModelFormat));
}

}  // namespace lowtide::core::cost
