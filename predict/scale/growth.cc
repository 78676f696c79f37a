#include "predict/scale/growth.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>
#include <vector>

namespace lowtide::core {
namespace {

constexpr int kMostExactDegree = 3;

Growth Term(double factor, int power) {
  Growth growth;
  growth.terms.resize(power + 1);
  growth.terms.back() = factor;
  return growth;
}

// a x^high + b x^low through two samples.
Growth TwoTerms(Sample first, Sample second, int high, int low) {
  const auto reduced = [&](Sample sample) {
    return Sample{std::pow(sample.size, high - low), sample.amount / std::pow(sample.size, low)};
  };
  const Sample from = reduced(first);
  const Sample to = reduced(second);
  Growth growth = Term((to.amount - from.amount) / (to.size - from.size), high);
  growth.terms[low] = to.amount - growth.terms[high] * to.size;
  return growth;
}

// (a x + b)^power through two samples.
Growth PowerOfLine(Sample first, Sample second, int power) {
  const auto root = [&](Sample sample) {
    return Sample{sample.size, std::pow(sample.amount, 1.0 / power)};
  };
  const Growth line = TwoTerms(root(first), root(second), 1, 0);
  Growth growth = Term(0, power);
  double binomial = 1;
  for (int i = 0; i <= power; ++i) {
    growth.terms[i] = binomial * std::pow(line.terms[1], i) * std::pow(line.terms[0], power - i);
    binomial *= static_cast<double>(power - i) / (i + 1);
  }
  return growth;
}

// c + b x^(degree-1) + a x^degree through three samples.
Growth ThreeTerms(std::span<const Sample, 3> samples, int degree) {
  const auto rise = [&](size_t i, int power) {
    return std::pow(samples[i + 1].size, power) - std::pow(samples[i].size, power);
  };
  const auto slope = [&](size_t i) {
    return Sample{rise(i, degree) / rise(i, degree - 1),
                  (samples[i + 1].amount - samples[i].amount) / rise(i, degree - 1)};
  };
  const Growth line = TwoTerms(slope(0), slope(1), 1, 0);
  Growth growth = Term(line.terms[1], degree);
  growth.terms[degree - 1] = line.terms[0];
  growth.terms[0] = samples[2].amount - growth.At(samples[2].size);
  return growth;
}

}  // namespace

double Growth::At(double size) const {
  double amount = 0;
  for (const double term : std::views::reverse(terms)) amount = amount * size + term;
  if (!least) return amount;
  const double share = size < least->size ? std::pow(size / least->size, degree()) : 1;
  return std::max(amount, share * least->amount);
}

double Median(std::vector<double> numbers) {
  std::ranges::sort(numbers);
  return (numbers[(numbers.size() - 1) / 2] + numbers[numbers.size() / 2]) / 2;
}

std::optional<Growth> FitExactly(std::span<const Sample> samples) {
  const auto holds = [&](const Growth& growth) {
    return std::ranges::all_of(samples, [&](Sample sample) {
      return std::abs(growth.At(sample.size) - sample.amount) <=
             1e-6 + 1e-12 * std::abs(sample.amount);
    });
  };
  const Sample first = samples.front();
  const Sample last = samples.back();
  for (int power = 0; power <= kMostExactDegree; ++power) {
    Growth growth = Term(last.amount / std::pow(last.size, power), power);
    if (holds(growth)) return growth;
  }
  if (Growth line = TwoTerms(first, last, 1, 0); holds(line)) return line;
  for (int power = 2; power <= kMostExactDegree; ++power) {
    for (const Growth& growth :
         {TwoTerms(first, last, power, power - 1), TwoTerms(first, last, power, 0),
          PowerOfLine(first, last, power)}) {
      if (growth.terms.back() > 0 && last.amount > first.amount && holds(growth)) return growth;
    }
  }
  return std::nullopt;
}

Growth FitTail(std::span<const Sample> samples, int degree) {
  const Sample last = samples.back();
  if (degree < 1 || samples.size() < 2 || last.amount <= samples[samples.size() - 2].amount) {
    return Term(last.amount, 0);
  }
  Growth growth = TwoTerms(samples[samples.size() - 2], last, degree, 0);
  if (degree > 1 && samples.size() > 2) {
    const Growth three = ThreeTerms(samples.last<3>(), degree);
    if (three.terms[degree] <= 0) return FitTail(samples, degree - 1);
    if (three.terms[degree - 1] >= 0) growth = three;
  }
  growth.least = {samples.front().size, std::ranges::min(samples, {}, &Sample::amount).amount};
  return growth;
}

}  // namespace lowtide::core
