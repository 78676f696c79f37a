#include "graph/names.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lowtide::core {
namespace {

// Each list is in the order of its enumerators.
constexpr auto Words(Phase /*type*/) {
  return std::array{"forward", "loss", "backward", "optimizer"};
}
constexpr auto Words(Kind /*type*/) {
  return std::array{"parameter", "buffer",          "input",    "activation",
                    "gradient",  "optimizer_state", "temporary"};
}
constexpr auto Words(Paging /*type*/) { return std::array{"never", "if_needed", "freely"}; }
constexpr auto Words(ProfileMode /*type*/) { return std::array{"time", "memory", "swap"}; }
constexpr auto Words(Verb /*type*/) {
  return std::array{"hold", "offload", "drop", "prefetch", "recompute", "release"};
}
constexpr auto Words(Method /*type*/) { return std::array{"keep", "swap", "recompute"}; }
constexpr auto Words(Strategy /*type*/) { return std::array{"best", "msps", "recompute", "swap"}; }

template <typename Enum>
std::string WordFor(Enum value) {
  return Words(value).at(static_cast<size_t>(value));
}

}  // namespace

std::string Name(Phase phase) { return WordFor(phase); }
std::string Name(Kind kind) { return WordFor(kind); }
std::string Name(Paging paging) { return WordFor(paging); }
std::string Name(ProfileMode mode) { return WordFor(mode); }
std::string Name(Verb verb) { return WordFor(verb); }
std::string Name(Method method) { return WordFor(method); }
std::string Name(Strategy strategy) { return WordFor(strategy); }

std::string ArgumentsText(const Op& op) {
  const int64_t shown = std::min<int64_t>(std::ssize(op.arguments), 8);
  const int64_t more = std::ssize(op.arguments) - shown + op.unlisted_arguments.value_or(0);
  const auto append = [](std::string* text, const TensorType& type) { *text += TypeText(type); };
  return absl::StrJoin(op.arguments.begin(), op.arguments.begin() + shown, ", ", append) +
         (more > 0 ? absl::StrCat(" and ", more, " more") : "");
}

template <typename Enum>
absl::StatusOr<Enum> ParseName(std::string_view text) {
  constexpr auto kWords = Words(Enum{});
  constexpr size_t kMostShown = 64;
  const absl::string_view word = absl::StripAsciiWhitespace({text.data(), text.size()});
  for (size_t i = 0; i < kWords.size(); ++i) {
    if (absl::EqualsIgnoreCase(word, kWords[i])) return static_cast<Enum>(i);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("\"", absl::Utf8SafeCEscape(word.substr(0, kMostShown)), "\" is not one of ",
                   absl::StrJoin(kWords, ", "), "."));
}

template absl::StatusOr<Phase> ParseName(std::string_view);
template absl::StatusOr<Kind> ParseName(std::string_view);
template absl::StatusOr<Paging> ParseName(std::string_view);
template absl::StatusOr<ProfileMode> ParseName(std::string_view);
template absl::StatusOr<Verb> ParseName(std::string_view);
template absl::StatusOr<Method> ParseName(std::string_view);
template absl::StatusOr<Strategy> ParseName(std::string_view);

}  // namespace lowtide::core
