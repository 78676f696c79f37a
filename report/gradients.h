// The gradient order and the bucket advice as text for a terminal.

#ifndef LOWTIDE_REPORT_GRADIENTS_H_
#define LOWTIDE_REPORT_GRADIENTS_H_

#include <string>

#include "predict/buckets.h"

namespace lowtide::core {

// A row for each gradient; with advice, also its bucket in the optimal merging.
std::string GradientOrderText(const GradientOrder& order, const BucketAdvice* advice = nullptr);

std::string BucketAdviceText(const GradientOrder& order, const AllReduceCost& cost,
                             const BucketAdvice& advice);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_GRADIENTS_H_
