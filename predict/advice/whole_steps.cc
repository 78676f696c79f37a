#include "predict/advice/whole_steps.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "predict/scale/growth.h"

namespace lowtide::core {
namespace {

double Slope(Sample from, Sample to) { return (to.amount - from.amount) / (to.size - from.size); }

// Goes through every one of two or more measurements, and on from the largest.
class Curve {
 public:
  // Unless it is flat, it ends with a power of the size from `least_degree` to `degree`.
  Curve(std::vector<Sample> samples, int least_degree, int degree)
      : samples_(std::move(samples)), tail_(FitTail(samples_, degree)) {
    if (tail_.degree() < least_degree) tail_ = FitTail(std::span(samples_).last(2), least_degree);
  }

  std::span<const Sample> samples() const { return samples_; }
  bool flat() const { return tail_.degree() == 0; }

  double At(int64_t batch) const {
    const auto size = static_cast<double>(batch);
    if (size >= samples_.back().size) return tail_.At(size);
    const auto to =
        std::ranges::upper_bound(samples_.begin() + 1, samples_.end(), size, {}, &Sample::size);
    const Sample from = to[-1];
    const int degree = std::max(tail_.degree(), 1);
    const auto rise = [&](double at) { return std::pow(at / from.size, degree) - 1; };
    const double amount = std::lerp(from.amount, to->amount, rise(size) / rise(to->size));
    if (size >= from.size) return amount;
    // A smaller step takes no more than the smallest, and no less than its share of it.
    return std::clamp(amount, from.amount * (1 + rise(size)), from.amount);
  }

 private:
  std::vector<Sample> samples_;
  Growth tail_;
};

// The search for the largest batch needs peaks that never fall.
std::vector<Sample> Rising(std::vector<Sample> samples) {
  for (size_t i = 1; i < samples.size(); ++i) {
    samples[i].amount = std::max(samples[i].amount, samples[i - 1].amount);
  }
  return samples;
}

int64_t WholeBytes(double bytes) { return std::llround(std::min(bytes, 0x1p62)); }

// What the earlier batches of a step leave in memory.
int64_t GradientBytes(const Profile& probe) {
  int64_t bytes = 0;
  for (const GradientReady& gradient : probe.gradients) bytes += gradient.bytes;
  return bytes;
}

template <typename Amount>
std::vector<Sample> SamplesOf(const MeasuredMethod& method, Amount StepCost::* amount) {
  std::vector<Sample> samples;
  samples.reserve(method.steps.size());
  for (const auto& [batch, cost] : method.steps) {
    samples.push_back({static_cast<double>(batch), static_cast<double>(cost.*amount)});
  }
  return samples;
}

class UserForecast final : public Forecast {
 public:
  UserForecast(const MeasuredMethod& method, const Forecast& plain, int least_degree, int degree,
               const Profile& probe, std::vector<std::string>& notes)
      : plain_(plain),
        smallest_(method.steps.begin()->first),
        largest_(method.steps.rbegin()->first),
        gradient_bytes_(GradientBytes(probe)),
        peak_(Rising(SamplesOf(method, &StepCost::peak_bytes)), least_degree, degree),
        seconds_(SamplesOf(method, &StepCost::seconds), least_degree, degree) {
    const std::string subject = absl::StrCat("At the sizes measured, ", method.name);
    const std::string way_out = " Measure it at larger batch sizes.";
    if (!PeakGrows(peak_.samples())) {
      reach_ = largest_;
      notes.push_back(absl::StrCat(subject, " has a peak that hardly grows, so it is not ",
                                   "advised beyond ", largest_, ".", way_out));
    } else if (degree == 1 && Bends(peak_.samples())) {
      notes.push_back(absl::StrCat(subject, " has a peak that is still moving between ops, so ",
                                   "less may fit than is shown.", way_out));
    }
    if (!TimeGrows(seconds_.samples())) {
      time_ratio_ = seconds_.At(largest_) / PlainAt(largest_).seconds;
      notes.push_back(absl::StrCat(subject, " takes mostly a fixed time, so its time is taken ",
                                   "to keep its ratio to that of none.", way_out));
    } else if (Leaps(seconds_.samples(), degree)) {
      notes.push_back(absl::StrCat(subject, " has a time that grows faster than its work, so it ",
                                   "may be faster than is shown. Measure it on an idle machine."));
    }
  }

  absl::StatusOr<StepCost> At(int64_t batch, int64_t steps) const override {
    LOWTIDE_ASSIGN_OR_RETURN(const StepCost plain, plain_.At(batch, 1));
    double peak = peak_.At(batch);
    double seconds = seconds_.At(batch);
    if (batch > largest_) seconds = std::max(seconds, time_ratio_ * plain.seconds);
    if (batch < smallest_) {
      // Weights and fixed times do not shrink, so it falls no faster than none does.
      const StepCost known = PlainAt(smallest_);
      peak = std::max(peak, peak_.At(smallest_) * Share(plain.peak_bytes, known.peak_bytes));
      seconds = std::max(seconds, seconds_.At(smallest_) * Share(plain.seconds, known.seconds));
    }
    if (steps == 1) return StepCost{WholeBytes(peak), seconds};

    // A whole step does not show how much of it is the optimizer, which runs only once. So time
    // that the method adds is taken to be each batch's, and time that it saves the optimizer's, as
    // far as that goes.
    LOWTIDE_ASSIGN_OR_RETURN(const StepCost repeated, plain_.At(batch, steps));
    const auto more = static_cast<double>(steps - 1);
    const double plain_again = (repeated.seconds - plain.seconds) / more;
    // Adding to gradients can make a further batch cost more than a whole step.
    const double whole_again = seconds * std::max(plain_again / plain.seconds, 1.0);
    const double again =
        std::min(plain_again, whole_again) + std::max(seconds - plain.seconds, 0.0);
    return StepCost{WholeBytes(peak) + gradient_bytes_, seconds + more * again};
  }

  int64_t reach() const override { return reach_; }

 private:
  StepCost PlainAt(int64_t batch) const { return plain_.At(batch, 1).value_or(StepCost()); }

  static double Share(auto part, auto whole) {
    return part < whole ? static_cast<double>(part) / static_cast<double>(whole) : 1;
  }

  // If not, it is at the optimizer or at the end of backward, and hides what activations take.
  bool PeakGrows(std::span<const Sample> peaks) const {
    constexpr double kLeastShare = 0.01;
    const auto rise =
        static_cast<double>(PlainAt(2 * largest_).peak_bytes - PlainAt(largest_).peak_bytes);
    return Slope(peaks[peaks.size() - 2], peaks.back()) >
           kLeastShare * rise / static_cast<double>(largest_);
  }

  static bool Bends(std::span<const Sample> peaks) {
    constexpr double kStraight = 0.9;
    if (peaks.size() < 3) return false;
    const auto last = peaks.last<3>();
    return Slope(last[0], last[1]) < kStraight * Slope(last[1], last[2]);
  }

  // If not, the host's time hides the device's.
  static bool TimeGrows(std::span<const Sample> times) {
    const Sample last = times.back();
    return Slope(times[times.size() - 2], last) * last.size > last.amount / 2;
  }

  static bool Leaps(std::span<const Sample> times, int degree) {
    constexpr double kClearlyMore = 1.5;
    const auto last = times.last<2>();
    return last[1].amount >
           kClearlyMore * last[0].amount * std::pow(last[1].size / last[0].size, degree);
  }

  const Forecast& plain_;
  int64_t smallest_;
  int64_t largest_;
  int64_t gradient_bytes_;
  Curve peak_;
  Curve seconds_;
  int64_t reach_ = kMostBatch;
  double time_ratio_ = 0;
};

class UnrolledForecast final : public Forecast {
 public:
  struct Curves {
    Curve peak;
    Curve lowest_peak;
    Curve batch_seconds;  // Without the optimizer.
    double optimizer_seconds = 0;
    double lowest_time_ratio = 1;
  };

  UnrolledForecast(const Profile& probe, Curves curves, int64_t budget_bytes)
      : curves_(std::move(curves)),
        budget_bytes_(budget_bytes),
        gradient_bytes_(GradientBytes(probe)) {
    for (const Value& value : probe.graph.values) {
      const bool stays = value.kind == Kind::kParameter || value.kind == Kind::kOptimizerState;
      if (stays && !value.producer) weight_bytes_ += value.bytes;
    }
  }

  absl::StatusOr<StepCost> At(int64_t batch, int64_t steps) const override {
    const int64_t waiting = steps > 1 ? gradient_bytes_ : 0;
    const int64_t plain = BytesAt(curves_.peak, batch) + waiting;
    const int64_t lowest = std::min(BytesAt(curves_.lowest_peak, batch) + waiting, plain);
    const int64_t peak = std::clamp(budget_bytes_, lowest, plain);
    double seconds = curves_.batch_seconds.At(batch);
    if (peak < plain) {
      const double share = static_cast<double>(plain - peak) / static_cast<double>(plain - lowest);
      seconds += share * (curves_.lowest_time_ratio - 1) * (seconds + curves_.optimizer_seconds);
    }
    return StepCost{peak, static_cast<double>(steps) * seconds + curves_.optimizer_seconds};
  }

  absl::StatusOr<int64_t> LowestPeak(int64_t batch) const override {
    return std::min(BytesAt(curves_.lowest_peak, batch), BytesAt(curves_.peak, batch));
  }

 private:
  int64_t BytesAt(const Curve& curve, int64_t batch) const {
    return std::max(WholeBytes(curve.At(batch)), weight_bytes_);
  }

  Curves curves_;
  int64_t budget_bytes_;
  int64_t gradient_bytes_;
  int64_t weight_bytes_ = 0;
};

double BatchOps(const Profile& profile) {
  return static_cast<double>(std::ranges::count_if(
      profile.graph.ops, [](const Op& op) { return op.phase != Phase::kOptimizer; }));
}

}  // namespace

std::unique_ptr<Forecast> MeasuredForecast(const MeasuredMethod& method, const Forecast& plain,
                                           const GraphScaler& scaler, const Profile& probe,
                                           std::vector<std::string>& notes) {
  return std::make_unique<UserForecast>(method, plain, scaler.input_degree(),
                                        std::max(scaler.degree(), 1), probe, notes);
}

absl::StatusOr<std::unique_ptr<Forecast>> LoopForecast(std::span<const Probe> probes,
                                                       const std::optional<PlanOptions>& options) {
  const Profile& largest = probes.back().profile;
  // The ops' own times give the optimizer's share of the measured step.
  const StepTime parts = Replay(largest);
  const double replayed = CumulativeSeconds(largest).back();
  const double optimizer_seconds =
      replayed > 0 ? StepSeconds(largest) * parts.optimizer_seconds / replayed : 0;
  // Counts of ops have no noise, so time goes by them.
  const double op_seconds =
      (StepSeconds(largest) - optimizer_seconds) / std::max(BatchOps(largest), 1.0);
  double lowest_time_ratio = 1;
  std::vector<Sample> peaks;
  std::vector<Sample> lowest_peaks;
  std::vector<Sample> times;
  for (const auto& [batch, profile] : probes) {
    CurvePoint lowest{PeakBytes(profile), StepSeconds(profile)};
    if (options) {
      LOWTIDE_ASSIGN_OR_RETURN(const auto curve, BudgetCurve(profile, *options, 2));
      lowest = curve.front();
    }
    const auto size = static_cast<double>(batch);
    peaks.push_back({size, static_cast<double>(PeakBytes(profile))});
    lowest_peaks.push_back({size, static_cast<double>(lowest.peak_bytes)});
    times.push_back({size, op_seconds * BatchOps(profile)});
    lowest_time_ratio = std::max(lowest.step_seconds / StepSeconds(profile), 1.0);
  }
  UnrolledForecast::Curves curves{.peak = Curve(Rising(peaks), 1, 2),
                                  .lowest_peak = Curve(Rising(lowest_peaks), 1, 2),
                                  .batch_seconds = Curve(times, 1, 2),
                                  .optimizer_seconds = optimizer_seconds,
                                  .lowest_time_ratio = lowest_time_ratio};
  // A lowest peak that has not begun to grow says nothing of where it will end.
  if (curves.lowest_peak.flat()) curves.lowest_peak = curves.peak;
  return std::make_unique<UnrolledForecast>(largest, std::move(curves),
                                            options ? options->budget_bytes : 0);
}

}  // namespace lowtide::core
