#include "report/gradients.h"

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "report/text.h"

namespace lowtide::core {

std::string GradientOrderText(const GradientOrder& order, const BucketAdvice* advice) {
  Table table(
      {Left("parameter"), Right("size"), Right("layer time"), Right("ready at"), Right("bucket")});
  size_t bucket = 0;
  int64_t bytes = 0;
  for (size_t i = 0; i < order.gradients.size(); ++i) {
    const Gradient& gradient = order.gradients[i];
    if (advice != nullptr && i == advice->optimal.ends[bucket]) ++bucket;
    table.Add({gradient.name, FormatBytes(gradient.bytes), FormatSeconds(gradient.layer_seconds),
               FormatSeconds(gradient.ready_seconds),
               advice == nullptr ? "" : absl::StrCat(bucket)});
    bytes += gradient.bytes;
  }
  return absl::StrCat(FormatCount(std::ssize(order.gradients), "gradient"), ", ",
                      FormatBytes(bytes), ", in a backward pass of ",
                      FormatSeconds(order.backward_seconds), "\n", table.Text());
}

std::string BucketAdviceText(const GradientOrder& order, const AllReduceCost& cost,
                             const BucketAdvice& advice) {
  Table table({Left("merging"), Right("messages"), Right("exposed"), Right("of backward")});
  const auto add = [&](const std::string& name, const Bucketing& bucketing) {
    table.Add({name, absl::StrCat(bucketing.ends.size()), FormatSeconds(bucketing.exposed_seconds),
               FormatShare(bucketing.exposed_seconds, order.backward_seconds)});
  };
  const std::string cap = absl::StrCat("bucket_cap_mb=", advice.best_cap_mb);
  add("per layer", advice.per_layer);
  add("single message", advice.single);
  add("DDP's default", advice.ddp_default);
  add(cap, advice.best_cap);
  add("optimal", advice.optimal);
  const double gain = advice.ddp_default.exposed_seconds - advice.best_cap.exposed_seconds;
  return absl::StrCat("Communication after backward ends, at ", FormatSeconds(cost.startup_seconds),
                      " a message and ", FormatSeconds(cost.seconds_per_byte * kMiB), " a MiB\n",
                      table.Text(),
                      gain > 0 ? absl::StrCat("\nGive DistributedDataParallel ", cap, " to save ",
                                              FormatSeconds(gain), " a step.\n")
                               : "\nNo bucket_cap_mb beats DistributedDataParallel's default.\n");
}

}  // namespace lowtide::core
