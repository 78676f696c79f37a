// Advice on merging gradients into all-reduce messages for data-parallel training.
//
// Messages go one at a time, beside backward, each as soon as its last gradient is ready and the
// message before it is done.

#ifndef LOWTIDE_PREDICT_BUCKETS_H_
#define LOWTIDE_PREDICT_BUCKETS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/profile.h"

namespace lowtide::core {

struct Gradient {
  std::string name;
  int64_t bytes = 0;
  double ready_seconds = 0;  // From the start of backward.
  double layer_seconds = 0;  // From the gradient before it.
};

struct GradientOrder {
  std::vector<Gradient> gradients;  // In the order that they become ready.
  double backward_seconds = 0;      // No gradient is ready later.
};

// Fails if the profile has no gradients.
absl::StatusOr<GradientOrder> OrderGradients(const Profile& profile);

// One all-reduce takes a + b x bytes.
struct AllReduceCost {
  double startup_seconds = 0;   // a
  double seconds_per_byte = 0;  // b

  double Seconds(int64_t bytes) const {
    return startup_seconds + (seconds_per_byte * static_cast<double>(bytes));
  }
};

// From a time such as "50us", and a rate such as "10GB/s" or "100 Gbit/s".
absl::StatusOr<AllReduceCost> ParseAllReduceCost(const std::string& latency,
                                                 const std::string& bandwidth);

struct AllReduceSample {
  int64_t bytes = 0;
  double seconds = 0;
};

// Least squares with a, b >= 0. Errors are relative, or the noise of the largest message would
// drown the start-up cost. Needs positive times for at least two sizes.
absl::StatusOr<AllReduceCost> FitAllReduce(std::span<const AllReduceSample> samples);

struct Bucketing {
  // For each bucket, the position after its last gradient.
  std::vector<size_t> ends;
  // How long communication goes on after backward is done.
  double exposed_seconds = 0;
};

struct BucketAdvice {
  Bucketing per_layer;  // A message for each gradient.
  Bucketing single;
  Bucketing ddp_default;  // 1 MiB, then 25 MiB each.
  int64_t best_cap_mb = 0;
  Bucketing best_cap;  // What DistributedDataParallel does with bucket_cap_mb = best_cap_mb.
  Bucketing optimal;   // No other merging finishes sooner.
};

// Fails if the cost is negative or not finite.
absl::StatusOr<BucketAdvice> AdviseBuckets(const GradientOrder& order, const AllReduceCost& cost);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_BUCKETS_H_
