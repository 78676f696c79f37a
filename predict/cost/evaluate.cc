#include "predict/cost/evaluate.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace lowtide::core::cost {
namespace {

template <typename Fit>
Fitted FitAndTest(const DataSet& data, const Settings& settings, Fit fit) {
  const DataSet taught = data.Where([](const Sample& sample) { return !sample.held_out(); });
  if (taught.samples.empty()) return {fit(data), settings, {}};
  Fitted fitted{fit(taught), settings, {}};
  fitted.errors.Add(fitted.model,
                    data.Where([](const Sample& sample) { return sample.held_out(); }));
  return fitted;
}

}  // namespace

void Errors::Add(const Model& model, const DataSet& data) {
  for (const Sample& sample : data.samples) {
    const Card& card = data.cards[sample.card];
    const std::string op(OpTypes()[sample.work.type].name);
    const double learned = model.Seconds(sample.work, card, sample.timing);
    for (Error* error : {&all, &by_op[op], &by_device[card.name]}) {
      ++error->samples;
      error->model_sum += std::abs(learned / sample.seconds - 1);
      error->roofline_sum += std::abs(RooflineSeconds(sample.work, card) / sample.seconds - 1);
    }
  }
}

Fitted TrainAndTest(const DataSet& data, const Settings& settings) {
  return FitAndTest(data, settings, [&](const DataSet& part) { return Train(part, settings); });
}

Fitted AdaptAndTest(const Model& model, const DataSet& data) {
  return FitAndTest(data, {}, [&](const DataSet& part) { return Adapt(model, part); });
}

absl::StatusOr<Fitted> Search(const DataSet& data, const Settings& settings) {
  const auto judges = [](const Sample& sample) { return sample.hash % 10 == 1; };
  const DataSet judged = data.Where(judges);
  const DataSet taught =
      data.Where([&](const Sample& sample) { return !sample.held_out() && !judges(sample); });
  if (judged.samples.empty() || taught.samples.empty()) {
    return absl::InvalidArgumentError("There are too few shapes to compare settings on.");
  }
  Settings best;
  double least = std::numeric_limits<double>::infinity();
  for (const int64_t width : {(settings.width + 1) / 2, settings.width, settings.width * 2}) {
    for (const double factor : {0.4, 1.0, 2.5}) {
      Settings tried = settings;
      tried.width = width;
      tried.learning_rate *= factor;
      Errors errors;
      errors.Add(Train(taught, tried), judged);
      if (errors.all.percent() >= least) continue;
      least = errors.all.percent();
      best = tried;
    }
  }
  return TrainAndTest(data, best);
}

absl::StatusOr<UnseenDevices> LeaveDevicesOut(const DataSet& data, const Settings& settings,
                                              int64_t adapt_samples) {
  if (data.cards.size() < 2) {
    return absl::InvalidArgumentError("Leaving a device out takes samples of two or more.");
  }
  UnseenDevices result;
  for (int card = 0; card < std::ssize(data.cards); ++card) {
    const Model model =
        Train(data.Where([card](const Sample& sample) { return sample.card != card; }), settings);
    const DataSet own = data.Where([card](const Sample& sample) { return sample.card == card; });
    result.unseen.Add(model, own);

    // The lowest hashes are as good as a random draw, and the same in each run.
    DataSet few = own;
    std::ranges::stable_sort(few.samples, {}, &Sample::hash);
    few.samples.resize(std::min(adapt_samples, std::ssize(own.samples)));
    const uint64_t last = few.samples.back().hash;
    result.adapted.Add(Adapt(model, few),
                       own.Where([last](const Sample& sample) { return sample.hash > last; }));
  }
  return result;
}

}  // namespace lowtide::core::cost
