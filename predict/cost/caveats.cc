#include "predict/cost/caveats.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace lowtide::core::cost {

void Caveats::Add(const Workload& work, double seconds) {
  constexpr double kReach = 2;  // How far past the largest sample the model is still trusted.
  seconds_ += seconds;
  const std::string kind = KindOf(work);
  Coverage seen;
  for (const KnownDevice& device : model_.devices) {
    const auto own = std::ranges::find(device.coverage, kind, &Coverage::kind);
    if (own == device.coverage.end()) continue;
    seen.most_flops = std::max(seen.most_flops, own->most_flops);
    seen.most_bytes = std::max(seen.most_bytes, own->most_bytes);
  }
  if (seen.most_bytes == 0) {
    doubts_["of kinds that the model has no samples of"] += seconds;
  } else if (work.flops > kReach * seen.most_flops || work.bytes > kReach * seen.most_bytes) {
    doubts_["over twice as large as any sample of their kind"] += seconds;
  } else if (model_.Device(card_.name) != nullptr && model_.AdapterFor(work, card_) == nullptr) {
    doubts_["of kinds that the model has seen on other devices only"] += seconds;
  }
  const bool half = work.precision == Precision::kFloat16 || work.precision == Precision::kBfloat16;
  if (half && work.flops > 0 && !card_.Has(work.precision)) {
    doubts_
        ["in a dtype that the card has no rate for: they are given float32's, and may not run"] +=
        seconds;
  }
}

std::vector<std::string> Caveats::Sentences() const {
  std::vector<std::string> sentences;
  if (model_.Device(card_.name) == nullptr) {
    sentences.push_back(absl::StrFormat(
        "The model has no samples from %s, and goes by its description alone.", card_.name));
  }
  for (const auto& [doubt, seconds] : doubts_) {
    if (seconds <= seconds_ / 20) continue;
    sentences.push_back(absl::StrFormat("%.0f%% of the device's time is in ops %s.",
                                        100 * seconds / seconds_, doubt));
  }
  return sentences;
}

}  // namespace lowtide::core::cost
