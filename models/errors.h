// Carries errors across the boundary between LibTorch, which throws, and code that returns them.

#ifndef LOWTIDE_MODELS_ERRORS_H_
#define LOWTIDE_MODELS_ERRORS_H_

#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"

namespace lowtide::core {

// For a step, which has to throw.
class StatusError : public std::runtime_error {
 public:
  explicit StatusError(absl::Status status)
      : std::runtime_error(std::string(status.message())), status_(std::move(status)) {}

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

// What went wrong, without C++ or TorchScript stack traces.
std::string Reason(const std::exception& error);

// What `work` returns, or else what it throws.
absl::Status Catching(const std::function<absl::Status()>& work);

bool IsOutOfMemory(const std::exception& error);
bool IsOutOfMemory(const absl::Status& status);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_ERRORS_H_
