// `with torch.autocast(...)` for C++.

#ifndef LOWTIDE_MODELS_AUTOCAST_H_
#define LOWTIDE_MODELS_AUTOCAST_H_

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

// NOLINTBEGIN(readability-identifier-naming): from ATen/autocast_mode.h, which includes every op.
namespace at::autocast {
void set_autocast_enabled(c10::DeviceType device_type, bool enabled);
void set_autocast_dtype(c10::DeviceType device_type, c10::ScalarType dtype);
void clear_cache();
int increment_nesting();
int decrement_nesting();
}  // namespace at::autocast
// NOLINTEND(readability-identifier-naming)

namespace lowtide::core {

// Does nothing without a `dtype`. Scopes do not nest.
class AutocastScope {
 public:
  AutocastScope(c10::DeviceType device, std::optional<c10::ScalarType> dtype)
      : device_(device), enabled_(dtype.has_value()) {
    if (!dtype) return;
    at::autocast::set_autocast_dtype(device_, *dtype);
    at::autocast::set_autocast_enabled(device_, true);
    at::autocast::increment_nesting();
  }
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;

  ~AutocastScope() {
    if (!enabled_) return;
    // The cached casts would be stale once the optimizer has changed the weights.
    if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(device_, false);
  }

 private:
  c10::DeviceType device_;
  bool enabled_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_AUTOCAST_H_
