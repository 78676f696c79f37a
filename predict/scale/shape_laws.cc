#include "predict/scale/shape_laws.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lowtide::core {
namespace {

constexpr double kMostExtent = 0x1p53;

// For a dimension that is rounded or depends on the data.
Growth FitRoughly(std::span<const Sample> samples) {
  const Sample first = samples.front();
  const Sample last = samples.back();
  const double power = std::log(std::max(last.amount, 1.0) / std::max(first.amount, 1.0)) /
                       std::log(last.size / first.size);
  const std::vector<Sample> ends = {first, last};
  return FitTail(ends, static_cast<int>(std::clamp(std::round(power), 1.0, 3.0)));
}

}  // namespace

int32_t ShapeLaws::FitDimension(std::span<const Sample> samples) {
  std::vector<std::pair<double, double>> key;
  for (const Sample sample : samples) key.emplace_back(sample.size, sample.amount);
  const auto [known, is_new] = by_samples_.try_emplace(key, std::ssize(laws_));
  if (!is_new) return known->second;

  const std::optional<Growth> exact = FitExactly(samples);
  const Law& law = laws_.emplace_back(exact ? *exact : FitRoughly(samples), exact.has_value());
  const auto extent = static_cast<int64_t>(samples.back().amount);
  if (law.growth.degree() == 0) {
    fixed_extents_.insert(extent);
  } else {
    growing_by_extent_.try_emplace(extent, known->second);
  }
  if (exact && exact->degree() == 1) {
    const auto run = static_cast<int64_t>(samples.back().size - samples.front().size);
    const auto rise = static_cast<int64_t>(samples.back().amount - samples.front().amount);
    stride_ = std::lcm(stride_, run / std::gcd(run, rise));
  }
  return known->second;
}

ShapeLaws::Shape ShapeLaws::Fit(std::vector<Seen> seen) {
  const std::vector<int64_t> last = seen.back().sizes;
  std::erase_if(seen, [&](const Seen& one) { return one.sizes.size() != last.size(); });
  Shape shape;
  for (size_t i = 0; i < last.size(); ++i) {
    const auto growing = growing_by_extent_.find(last[i]);
    // An extent that is both, as 12 may be the batch and the heads, is taken to grow only in front.
    if (seen.size() == 1 && growing != growing_by_extent_.end() &&
        (i == 0 || !fixed_extents_.contains(last[i]))) {
      shape.push_back(growing->second);
      continue;
    }
    std::vector<Sample> samples;
    samples.reserve(seen.size());
    for (const Seen& one : seen) samples.push_back({one.batch, static_cast<double>(one.sizes[i])});
    shape.push_back(FitDimension(samples));
  }
  return shape;
}

std::vector<int64_t> ShapeLaws::At(const Shape& shape, int64_t batch) const {
  std::vector<int64_t> sizes;
  sizes.reserve(shape.size());
  for (const int32_t law : shape) {
    const double extent = laws_[law].growth.At(static_cast<double>(batch));
    sizes.push_back(std::llround(std::clamp(extent, 0.0, kMostExtent)));
  }
  return sizes;
}

int ShapeLaws::Degree(const Shape& shape) const {
  int degree = 0;
  for (const int32_t law : shape) degree += laws_[law].growth.degree();
  return degree;
}

bool ShapeLaws::IsExact(const Shape& shape) const {
  return std::ranges::all_of(shape, [&](int32_t law) { return laws_[law].exact; });
}

}  // namespace lowtide::core
