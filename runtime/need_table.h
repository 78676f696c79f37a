// Predicts how far an op will raise the allocator's count, so that room can be made before it runs.

#ifndef LOWTIDE_RUNTIME_NEED_TABLE_H_
#define LOWTIDE_RUNTIME_NEED_TABLE_H_

#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/container/flat_hash_map.h"

namespace lowtide::core {

struct Need {
  int64_t likely_bytes = 0;
  int64_t possible_bytes = 0;
};

class NeedTable {
 public:
  // What a call with these very sizes took last time.
  std::optional<int64_t> Recall(uint64_t call) const {
    const auto found = by_call_.find(call);
    return found == by_call_.end() ? std::nullopt : std::optional(found->second);
  }

  // For new sizes: scales a guess at the outputs by how the op's last such guess turned out.
  std::optional<int64_t> Scale(uint64_t signature, int64_t guess_bytes) const {
    const auto found = ratios_.find(signature);
    if (found == ratios_.end()) return std::nullopt;
    return static_cast<int64_t>(found->second * static_cast<double>(guess_bytes));
  }

  Need Estimate(uint64_t signature, int64_t guess_bytes) const {
    const std::optional<int64_t> bytes = Scale(signature, guess_bytes);
    if (!bytes) return {guess_bytes, kUnknownRatio * guess_bytes};
    return {std::min(*bytes, guess_bytes), *bytes + *bytes / 4};
  }

  void Learn(uint64_t call, int64_t bytes) {
    if (by_call_.size() >= kMaxCalls) by_call_.clear();
    by_call_[call] = bytes;
  }

  void LearnRatio(uint64_t signature, int64_t guess_bytes, int64_t bytes) {
    if (guess_bytes <= 0) return;
    const double ratio =
        std::min(static_cast<double>(bytes) / static_cast<double>(guess_bytes), kMaxRatio);
    double& known = ratios_[signature];
    // It fades, so that a workspace allocated once is not expected for ever.
    known = std::max(ratio, (known + ratio) / 2);
  }

 private:
  static constexpr int64_t kUnknownRatio = 4;
  static constexpr double kMaxRatio = 64;
  static constexpr size_t kMaxCalls = 1 << 16;  // Sizes may never repeat.

  absl::flat_hash_map<uint64_t, int64_t> by_call_;
  absl::flat_hash_map<uint64_t, double> ratios_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_NEED_TABLE_H_
