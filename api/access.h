// The passage between the library's own types and the public ones.

#ifndef LOWTIDE_API_ACCESS_H_
#define LOWTIDE_API_ACCESS_H_

#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"
#include "lowtide/lowtide.h"

namespace lowtide::core {

// The edge at which a Status becomes an exception.
void OrThrow(const absl::Status& status);

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

struct Access {
  static std::optional<lowtide::Profile> Wrap(std::shared_ptr<const Profile> data) {
    return data ? std::optional(lowtide::Profile(std::move(data))) : std::nullopt;
  }
  static std::optional<lowtide::Plan> Wrap(std::shared_ptr<const Plan> data) {
    return data ? std::optional(lowtide::Plan(std::move(data))) : std::nullopt;
  }
  static lowtide::Profile Own(Profile data) {
    return lowtide::Profile(std::make_shared<const Profile>(std::move(data)));
  }
  static lowtide::Plan Own(Plan data) {
    return lowtide::Plan(std::make_shared<const Plan>(std::move(data)));
  }
  static void SetHitRate(lowtide::Profile& profile, double rate) {
    profile.op_cache_hit_rate_ = rate;
  }
  static const std::shared_ptr<const Profile>& Data(const lowtide::Profile& profile) {
    return profile.data_;
  }
  static const std::shared_ptr<const Plan>& Data(const lowtide::Plan& plan) { return plan.data_; }
};

// Empty text means the default.
std::optional<int64_t> ParseHostLimit(const std::string& text);

}  // namespace lowtide::core

#endif  // LOWTIDE_API_ACCESS_H_
