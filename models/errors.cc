#include "models/errors.h"

#include <c10/util/Exception.h>

#include <new>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace lowtide::core {
namespace {

// The interpreter rethrows every error as a std::runtime_error, so only the words are left.
bool SaysOutOfMemory(absl::string_view text) {
  return absl::StrContains(text, "out of memory") ||
         absl::StrContains(text, "can't allocate memory");
}

}  // namespace

std::string Reason(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return "The host is out of memory.";
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  absl::string_view text = absl::StripAsciiWhitespace(
      torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
  if (absl::StrContains(text, "failed in the TorchScript interpreter")) {
    constexpr absl::string_view kLabel = "\nRuntimeError: ";
    const size_t label = text.rfind(kLabel);
    text.remove_prefix(label != absl::string_view::npos ? label + kLabel.size()
                                                        : text.rfind('\n') + 1);
  }
  return std::string(text.substr(0, text.find("\nException raised from")));
}

absl::Status Catching(const std::function<absl::Status()>& work) {
  try {
    return work();
  } catch (const StatusError& error) {
    return error.status();
  } catch (const std::exception& error) {
    return absl::InternalError(Reason(error));
  }
}

bool IsOutOfMemory(const std::exception& error) { return SaysOutOfMemory(Reason(error)); }

bool IsOutOfMemory(const absl::Status& status) { return SaysOutOfMemory(status.message()); }

}  // namespace lowtide::core
