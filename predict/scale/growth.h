// How one quantity grows with the size of a step: its batch, length or patch size.

#ifndef LOWTIDE_PREDICT_SCALE_GROWTH_H_
#define LOWTIDE_PREDICT_SCALE_GROWTH_H_

#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"

namespace lowtide::core {

struct Sample {
  double size = 0;
  double amount = 0;
};

// A polynomial in the size, with a floor.
struct Growth {
  absl::InlinedVector<double, 4> terms = {0};  // The constant first.
  // From this size on it has at least this amount, and below it, that size's share. A steep fit
  // would otherwise reach zero at a small size.
  std::optional<Sample> least = std::nullopt;

  int degree() const { return static_cast<int>(terms.size()) - 1; }
  double At(double size) const;
};

// Of one or more.
double Median(std::vector<double> numbers);

// The fits take one or more samples, in order of size.

// The simplest law that gives every sample exactly. Each law has at most two unknowns, so a third
// sample is a test of it: a x^k, a x + b, a x^k + b x^(k-1), a x^k + b and (a x + b)^k, up to
// cubes.
std::optional<Growth> FitExactly(std::span<const Sample> samples);

// A curve of at most that degree through the last samples, which never falls, and whose floor is
// the lowest sample. It suits a peak, which is the highest of several curves and so follows the
// steepest in the end.
Growth FitTail(std::span<const Sample> samples, int degree);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_SCALE_GROWTH_H_
