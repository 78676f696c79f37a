#include "predict/cost/train.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <random>
#include <utility>
#include <vector>

namespace lowtide::core::cost {
namespace {

constexpr int kHiddenLayers = 3;
constexpr int kBatch = 128;
// The loss is the percentage error, squared only below this.
constexpr double kSmallError = 0.02;
// Where the samples cannot tell, a slow kernel is blamed on the chip and not on the memory.
constexpr double kMemoryPrior = 0.02;
// A term that has faded out gets no gradient from the error, so this draws it back.
constexpr double kNominalPrior = 0.003;
constexpr float kDecay = 0.01F;

struct Schedule {
  int64_t steps = 0;
  double rate = 0;
  bool shared = false;  // Whether the shared network learns too.
  double adapter_decay = 0;
  // How often a sample goes without its adapter, so that the network can do without one.
  double anonymous_share = 0;
};

struct Example {
  std::vector<float> features;
  Terms nominal;
  double log_seconds = 0;
};

// One device's part in training.
struct Source {
  size_t device = 0;  // In the model.
  std::vector<Example> examples;
  Adapter gradient;
  Adam first;
  Adam last;
};

void Cover(const Workload& work, std::vector<Coverage>& coverage) {
  const std::string kind = KindOf(work);
  auto found = std::ranges::find(coverage, kind, &Coverage::kind);
  if (found == coverage.end()) found = coverage.insert(found, {.kind = kind});
  ++found->samples;
  found->most_flops = std::max(found->most_flops, work.flops);
  found->most_bytes = std::max(found->most_bytes, work.bytes);
}

// Also makes the devices known to the model.
std::vector<Source> MakeSources(const DataSet& data, Model& model) {
  std::vector<Source> sources;
  std::vector<std::optional<size_t>> source_of(data.cards.size());
  const Adapter zero = Adapter::Zero(model.network);
  for (const Sample& sample : data.samples) {
    const Card& card = data.cards[sample.card];
    std::optional<size_t>& index = source_of[sample.card];
    if (!index) {
      index = sources.size();
      if (model.Device(card.name) == nullptr) model.devices.push_back({card.name, {}, zero});
      const size_t device = model.Device(card.name) - model.devices.data();
      sources.push_back({device, {}, zero, Adam(zero.first), Adam(zero.last)});
    }
    Source& source = sources[*index];
    Cover(sample.work, model.devices[source.device].coverage);
    source.examples.push_back({Features(sample.work, card),
                               NominalTerms(sample.work, card, sample.timing),
                               std::log(sample.seconds)});
  }
  return sources;
}

// The loss's derivative by each of the network's outputs.
std::array<float, Terms::kCount> Slopes(const Example& example, std::span<const float> outputs) {
  const Terms terms = Correct(example.nominal, outputs);
  const double error = std::log(terms.Total()) - example.log_seconds;
  // Bounded, so that a wild sample pulls no harder than a poor one.
  const double pull =
      std::clamp(error / kSmallError, -1.0, 1.0) * std::exp(std::clamp(error, -1.0, 1.0));
  const std::array<double, Terms::kCount> shares = terms.Shares();
  std::array<float, Terms::kCount> slopes{};
  for (size_t i = 0; i < slopes.size(); ++i) {
    const bool slow_memory = i == Terms::kMemory && outputs[i] > 0;
    slopes[i] = static_cast<float>(pull * shares[i] +
                                   (slow_memory ? kMemoryPrior : kNominalPrior) * outputs[i]);
  }
  return slopes;
}

// Four decimals lose nothing that counts, and keep the file small.
void Round(Layer& layer) {
  for (float& weight : layer.weights) weight = std::round(weight * 1e4F) / 1e4F + 0.0F;
}

// The weights of an input that no sample sets are still random, and must not speak when one does.
void SilenceUnusedInputs(const std::vector<Source>& sources, Layer& first) {
  std::vector<bool> used(first.inputs);
  for (const Source& source : sources) {
    for (const Example& example : source.examples) {
      for (size_t i = 0; i < used.size(); ++i) used[i] = used[i] || example.features[i] != 0;
    }
  }
  for (size_t i = 0; i < used.size() * first.outputs; ++i) {
    if (!used[i / first.outputs]) first.weights[i] = 0;
  }
}

void Fit(const DataSet& data, const Schedule& schedule, std::mt19937_64& random, Model& model) {
  std::vector<Source> sources = MakeSources(data, model);
  // Drawn by the root of their counts, so that a device with few samples is not drowned.
  std::vector<double> bounds;
  bounds.reserve(sources.size());
  double total = 0;
  for (const Source& source : sources) bounds.push_back(total += std::sqrt(source.examples.size()));

  Network gradient;
  std::vector<Adam> optimizers;
  for (const Layer& layer : model.network) {
    gradient.push_back(layer.ZeroLike());
    optimizers.emplace_back(layer);
  }

  Pass pass;
  for (int64_t step = 0; step < schedule.steps; ++step) {
    for (int i = 0; i < kBatch; ++i) {
      Source& source =
          sources[std::ranges::lower_bound(bounds, Uniform(random) * total) - bounds.begin()];
      const Example& example = source.examples[random() % source.examples.size()];
      const bool anonymous = Uniform(random) < schedule.anonymous_share;
      const Adapter* adapter = anonymous ? nullptr : &model.devices[source.device].adapter;
      const auto slopes = Slopes(example, pass.Forward(model.network, adapter, example.features));
      pass.Backward(model.network, adapter, slopes, schedule.shared ? &gradient : nullptr,
                    anonymous ? nullptr : &source.gradient);
    }
    // Up over the first twentieth of the steps, and down to zero over all.
    const double done = (static_cast<double>(step) + 0.5) / static_cast<double>(schedule.steps);
    const auto rate = static_cast<float>(schedule.rate * std::min(20 * done, 1 - done));
    for (size_t i = 0; schedule.shared && i < gradient.size(); ++i) {
      optimizers[i].Step(model.network[i], gradient[i], rate, kDecay);
    }
    for (Source& source : sources) {
      Adapter& adapter = model.devices[source.device].adapter;
      const auto decay = static_cast<float>(schedule.adapter_decay);
      source.first.Step(adapter.first, source.gradient.first, rate, decay);
      source.last.Step(adapter.last, source.gradient.last, rate, decay);
    }
  }

  if (schedule.shared) SilenceUnusedInputs(sources, model.network.front());
  for (Layer& layer : model.network) Round(layer);
  for (KnownDevice& device : model.devices) {
    Round(device.adapter.first);
    Round(device.adapter.last);
  }
}

}  // namespace

Model Train(const DataSet& data, const Settings& settings) {
  constexpr int64_t kLeastStepsPerEpoch = 25;
  std::mt19937_64 random(settings.seed);
  Model model;
  auto inputs = static_cast<int32_t>(Features({}, {}).size());
  for (int i = 0; i < kHiddenLayers; ++i) {
    model.network.push_back(Layer::Random(inputs, static_cast<int32_t>(settings.width), random));
    inputs = model.network.back().outputs;
  }
  model.network.push_back(Layer::Zero(inputs, Terms::kCount));  // So it starts as the roofline.
  Fit(data,
      {.steps = settings.epochs * std::max(std::ssize(data.samples) / kBatch, kLeastStepsPerEpoch),
       .rate = settings.learning_rate,
       .shared = true,
       .adapter_decay = 0.1,
       .anonymous_share = 0.4},
      random, model);
  return model;
}

Model Adapt(Model model, const DataSet& data) {
  std::mt19937_64 random(0);
  for (int card = 0; card < std::ssize(data.cards); ++card) {
    const DataSet own = data.Where([card](const Sample& sample) { return sample.card == card; });
    if (own.samples.empty()) continue;
    // More samples earn more steps, and a freer hand.
    const int64_t count = std::ssize(own.samples);
    Fit(own,
        {.steps = 300 + count / 10,
         .rate = 0.003,
         .adapter_decay = 200.0 / static_cast<double>(std::max<int64_t>(count, 20))},
        random, model);
  }
  return model;
}

}  // namespace lowtide::core::cost
