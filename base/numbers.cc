#include "base/numbers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace lowtide::core {
namespace {

constexpr size_t kMostShown = 64;

struct Separator {
  const char* text;
  // Whether another kind may stand between two of it. "8x16,8x16" is more likely two shapes.
  bool mixes;
};

// Those that bind least come first. The last two also group thousands.
constexpr std::array<Separator, 5> kSeparators = {
    {{"x", false}, {";", false}, {", ", true}, {" ", true}, {",", true}}};

// Three digits, as follow a mark for thousands.
bool IsGroup(absl::string_view text) {
  return text.size() == 3 && std::ranges::all_of(text, absl::ascii_isdigit);
}

// "024" is written only as a part of a larger number.
bool IsOnlyAGroup(absl::string_view text) { return IsGroup(text) && text.front() == '0'; }

// The two or more parts of "-1,500,000", if `marks` group its thousands.
std::optional<std::vector<std::string>> Thousands(absl::string_view text, const char* marks) {
  std::vector<std::string> parts = absl::StrSplit(text, absl::ByAnyChar(marks));
  const absl::string_view first = absl::StripPrefix(absl::StripPrefix(parts[0], "-"), "+");
  const bool leads = !first.empty() && first.size() <= 3 && first.front() != '0' &&
                     std::ranges::all_of(first, absl::ascii_isdigit);
  if (!leads || parts.size() < 2 || !std::all_of(parts.begin() + 1, parts.end(), IsGroup)) {
    return std::nullopt;
  }
  return parts;
}

std::string Ungrouped(const std::string& text, const char* marks) {
  const auto parts = Thousands(text, marks);
  return parts ? absl::StrJoin(*parts, "") : text;
}

// Takes off one pair of brackets, with the trailing comma that Python allows in them.
bool ConsumeBrackets(absl::string_view& text) {
  const bool square = absl::StartsWith(text, "[") && absl::EndsWith(text, "]");
  if (!square && !(absl::StartsWith(text, "(") && absl::EndsWith(text, ")"))) return false;
  text = absl::StripSuffix(absl::StripAsciiWhitespace(text.substr(1, text.size() - 2)), ",");
  return true;
}

// Adds the numbers of `text`, which is the `whole` list or a part of it, to `numbers`.
absl::Status ReadList(const std::string& text, std::span<const Separator> separators, bool whole,
                      std::vector<int64_t>& numbers) {
  if (IsOnlyAGroup(text)) {
    return RefuseText(text, "looks like the end of a larger number, so the list is ambiguous",
                      "Write each number with digits alone, as in 1024.");
  }
  if (const auto parts = Thousands(text, ", ")) {
    if (std::all_of(parts->begin() + 1, parts->end(), IsOnlyAGroup)) {
      separators = {};
    } else if (!whole) {
      return RefuseText(text, "is ambiguous",
                        absl::StrCat("Write ", absl::StrJoin(*parts, ""), " for one number, or ",
                                     "put the same separator between all the numbers."));
    }
  } else if (separators.empty() && text.find_first_of(",; ") != std::string::npos) {
    return RefuseText(text, "has another separator than the rest",
                      "Use one throughout, and give each shape as its own argument.");
  }
  const auto found = std::ranges::find_if(
      separators, [&](Separator separator) { return absl::StrContains(text, separator.text); });
  if (found == separators.end()) {
    LOWTIDE_ASSIGN_OR_RETURN(numbers.emplace_back(), ParseInteger(text));
    return absl::OkStatus();
  }
  const std::span<const Separator> inner(found->mixes ? found + 1 : separators.end(),
                                         separators.end());
  for (const absl::string_view field : absl::StrSplit(text, found->text)) {
    const std::string part(absl::StripAsciiWhitespace(field));
    if (part.empty()) return RefuseText(text, "lacks a number", "Add it, or drop a separator.");
    LOWTIDE_RETURN_IF_ERROR(ReadList(part, inner, /*whole=*/false, numbers));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> ReadList(absl::string_view text,
                                              std::span<const Separator> separators) {
  std::vector<int64_t> numbers;
  if (text.empty()) return numbers;
  LOWTIDE_RETURN_IF_ERROR(
      ReadList(absl::StrReplaceAll(text, {{" ,", ", "}}), separators, /*whole=*/true, numbers));
  return numbers;
}

}  // namespace

std::string Tidy(std::string_view text) {
  std::string tidy = absl::StrReplaceAll(std::string(text), {{"\u00a0", " "},
                                                             {"\u2009", " "},
                                                             {"\u202f", " "},
                                                             {"\ufeff", ""},
                                                             {"\uff0c", ","},
                                                             {"\u2019", "'"},
                                                             {"\u2212", "-"},
                                                             {"\u00d7", "x"}});
  std::ranges::replace_if(tidy, absl::ascii_isspace, ' ');
  absl::RemoveExtraAsciiWhitespace(&tidy);
  absl::AsciiStrToLower(&tidy);
  return tidy;
}

absl::Status RefuseText(std::string_view text, const std::string& fault,
                        const std::string& way_out) {
  const std::string shown(text.substr(0, kMostShown));
  return absl::InvalidArgumentError(
      absl::StrCat("\"", absl::Utf8SafeCEscape(shown), "\" ", fault, ". ", way_out));
}

absl::StatusOr<double> ParseNumber(std::string_view text) {
  const std::string tidy = Tidy(text);
  if (const auto parts = Thousands(tidy, ","); parts && parts->size() == 2) {
    return RefuseText(
        text, "is ambiguous",
        absl::StrCat("Write ", absl::StrJoin(*parts, ""), " or ", absl::StrJoin(*parts, "."), "."));
  }
  // The last point or comma is the decimal mark, unless there are more like it.
  size_t mark = tidy.find_last_of(".,");
  if (mark != std::string::npos && tidy.find(tidy[mark]) != mark) mark = std::string::npos;
  std::string plain = Ungrouped(tidy.substr(0, mark), ",. _'");
  if (mark != std::string::npos) absl::StrAppend(&plain, ".", tidy.substr(mark + 1));
  double number = 0;
  if (!absl::StrContains(plain, 'x') && absl::SimpleAtod(plain, &number) && std::isfinite(number)) {
    return number;
  }
  return RefuseText(text, "is not a number", "Write one such as 20, 0.5 or 1e-3.");
}

absl::StatusOr<int64_t> ParseInteger(std::string_view text) {
  constexpr double kMostExact = 0x1p53;
  const std::string tidy = Tidy(text);
  if (int64_t number = 0; absl::SimpleAtoi(Ungrouped(tidy, ", _'"), &number)) return number;
  if (const auto parts = Thousands(tidy, "."); parts && parts->size() == 2) {
    return RefuseText(text, "is ambiguous",
                      absl::StrCat("Write ", absl::StrJoin(*parts, ""), " if the point groups ",
                                   "thousands, or else a whole number."));
  }
  // With a comma, as in "1,0", it is more likely a list than a decimal.
  const absl::StatusOr<double> number = ParseNumber(tidy);
  if (number.ok() && !absl::StrContains(tidy, ',') && *number == std::floor(*number)) {
    if (std::abs(*number) <= kMostExact) return static_cast<int64_t>(*number);
    return RefuseText(text, "is too large", "Check its digits.");
  }
  return RefuseText(text, "is not one whole number", "Write one such as 1024.");
}

absl::StatusOr<std::vector<int64_t>> ParseIntegers(std::string_view text) {
  const std::string tidy = Tidy(text);
  absl::string_view list = tidy;
  if (!ConsumeBrackets(list)) absl::ConsumeSuffix(&list, ",");
  return ReadList(list, std::span(kSeparators).subspan(1));
}

absl::StatusOr<std::vector<int64_t>> ParseShape(std::string_view text) {
  const std::string tidy = absl::StrReplaceAll(Tidy(text), {{"*", "x"}});
  absl::string_view list = tidy;
  if (absl::ConsumePrefix(&list, "torch.size")) ConsumeBrackets(list);
  if (!ConsumeBrackets(list) && (list.empty() || list.back() == ',')) {
    return RefuseText(text, "lacks a number", "If the shape has spaces, put it in quotes.");
  }
  return ReadList(list, kSeparators);
}

}  // namespace lowtide::core
