#include "base/units.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/numbers.h"
#include "base/status.h"

namespace lowtide::core {
namespace {

// A caching allocator reserves more than it hands out, because its blocks fragment.
constexpr double kUsableShare = 0.92;
constexpr int64_t kMostBytes = int64_t{1} << 60;
constexpr size_t kMostCharacters = 64;

constexpr const char* kSizeAdvice = "Write a size such as 20GiB or 500MB.";
constexpr const char* kBudgetAdvice =
    "Write a size such as 20GiB, a share of the unplanned peak such as 50%, or auto.";

struct Quantity {
  double number = 0;
  std::string unit;  // In lower case.
};

absl::StatusOr<Quantity> ParseQuantity(std::string_view text, const std::string& advice) {
  if (text.size() > kMostCharacters) return RefuseText(text, "is too long for a size", advice);
  const std::string tidy = Tidy(text);
  if (tidy.starts_with('-')) return RefuseText(text, "is negative", advice);
  if (std::ranges::none_of(tidy, absl::ascii_isdigit))
    return RefuseText(text, "is not a size", advice);
  const size_t unit_start = tidy.find_last_of("0123456789.") + 1;
  LOWTIDE_ASSIGN_OR_RETURN(const double number, ParseNumber(tidy.substr(0, unit_start)));
  return Quantity{.number = number, .unit = Tidy(tidy.substr(unit_start))};
}

std::optional<double> UnitBytes(std::string unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const size_t power = std::string_view("kmgtp").find(unit[0]);
  if (power == std::string_view::npos) return std::nullopt;
  unit.erase(0, 1);
  if (unit.empty() || unit == "b") return std::pow(1000.0, power + 1);
  if (unit == "i" || unit == "ib") return std::pow(1024.0, power + 1);
  return std::nullopt;
}

absl::StatusOr<int64_t> ToBytes(std::string_view text, const Quantity& quantity,
                                const std::string& advice) {
  const std::optional<double> unit = UnitBytes(quantity.unit);
  if (!unit) return RefuseText(text, "has no unit that Lowtide knows", advice);
  const double bytes = quantity.number * *unit;
  if (!(bytes <= static_cast<double>(kMostBytes))) return RefuseText(text, "is too large", advice);
  if (*unit == 1 && bytes != std::floor(bytes)) {
    return RefuseText(text, "is not a whole number of bytes", advice);
  }
  return std::llround(bytes);
}

// Three significant digits, or all of those before the point.
std::string WithUnit(double number, const char* unit) {
  const double size = std::abs(number);
  const int decimals = (size < 99.95 ? 1 : 0) + (size < 9.995 ? 1 : 0);
  return absl::StrFormat("%.*f %s", decimals, number, unit);
}

}  // namespace

int64_t BudgetSpec::Resolve(int64_t unplanned_peak_bytes, int64_t capacity_bytes) const {
  const auto share = [](double part, int64_t whole) {
    return static_cast<int64_t>(
        std::min(part * static_cast<double>(whole), static_cast<double>(kMostBytes)));
  };
  if (form == Form::kBytes) return bytes;
  if (form == Form::kFraction) return share(fraction, unplanned_peak_bytes);
  return capacity_bytes > 0 ? share(kUsableShare, capacity_bytes) : unplanned_peak_bytes;
}

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  LOWTIDE_ASSIGN_OR_RETURN(const Quantity quantity, ParseQuantity(text, kSizeAdvice));
  return ToBytes(text, quantity, kSizeAdvice);
}

absl::StatusOr<BudgetSpec> ParseBudget(std::string_view text) {
  if (Tidy(text) == "auto") return BudgetSpec{};
  LOWTIDE_ASSIGN_OR_RETURN(const Quantity quantity, ParseQuantity(text, kBudgetAdvice));
  if (quantity.number == 0) return RefuseText(text, "leaves no memory", kBudgetAdvice);
  if (quantity.unit == "%") {
    return BudgetSpec{.form = BudgetSpec::Form::kFraction, .fraction = quantity.number / 100};
  }
  if (quantity.unit.empty() && quantity.number < 1) {
    return RefuseText(text, "is ambiguous",
                      absl::StrFormat("Write %g%% for a share of the unplanned peak, or %gGiB.",
                                      quantity.number * 100, quantity.number));
  }
  LOWTIDE_ASSIGN_OR_RETURN(const int64_t bytes, ToBytes(text, quantity, kBudgetAdvice));
  return BudgetSpec{.form = BudgetSpec::Form::kBytes, .bytes = bytes};
}

absl::StatusOr<double> ParseLatency(const std::string& text) {
  const std::string tidy =
      absl::StrReplaceAll(Tidy(text), {{" ", ""}, {"\u00b5", "u"}, {"\u03bc", "u"}, {"sec", "s"}});
  if (tidy == "0") return 0;
  for (const auto& [unit, seconds] :
       {std::pair("ns", 1e-9), {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}}) {
    if (!tidy.ends_with(unit)) continue;
    const absl::StatusOr<double> number = ParseNumber(absl::StripSuffix(tidy, unit));
    if (number.ok() && *number >= 0) return *number * seconds;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("The latency \"", text, "\" is not a time with a unit, such as 50us or 0.2ms."));
}

absl::StatusOr<double> ParseBandwidth(const std::string& text) {
  const auto refuse = [&text](const char* fault) {
    return absl::InvalidArgumentError(
        absl::StrCat("The bandwidth \"", text, "\" ", fault,
                     ". Write bytes as in 12.5GB/s, or bits as in 100Gbit/s."));
  };
  absl::string_view size = absl::StripAsciiWhitespace(text);
  for (const char* per_second : {"/sec", "/s", "/S", "ps"}) absl::ConsumeSuffix(&size, per_second);
  bool in_bits = absl::ConsumeSuffix(&size, "bit") || absl::ConsumeSuffix(&size, "bits");
  if (absl::ConsumeSuffix(&size, "b")) {
    // "Gb" is bits by convention, but people who write "gb" may mean either.
    if (std::ranges::none_of(size, absl::ascii_isupper)) return refuse("may be bytes or bits");
    in_bits = true;
  }
  const absl::StatusOr<int64_t> count = ParseBytes(std::string(size));
  if (!count.ok() || *count == 0) return refuse("is not a rate above zero");
  if (*count < 1000) return refuse("lacks a unit");
  return static_cast<double>(*count) / (in_bits ? 8 : 1);
}

std::string FormatBytes(int64_t bytes) {
  if (bytes > -kKiB && bytes < kKiB) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB"};
  double number = static_cast<double>(bytes) / kKiB;
  size_t unit = 0;
  for (; std::abs(number) >= 1023.5 && unit + 1 < kUnits.size(); ++unit) number /= kKiB;
  return WithUnit(number, kUnits[unit]);
}

std::string FormatAtLeast(int64_t bytes) {
  for (int64_t shown = bytes;; shown += bytes / 2000 + 1) {
    std::string text = FormatBytes(shown);
    if (ParseBytes(text).value_or(bytes) >= bytes) return text;
  }
}

std::string FormatSeconds(double seconds) {
  if (seconds == 0) return "0 s";
  constexpr std::array kUnits = {"s", "ms", "us", "ns"};
  size_t unit = 0;
  for (; std::abs(seconds) < 0.9995 && unit + 1 < kUnits.size(); ++unit) seconds *= 1000;
  return WithUnit(seconds, kUnits[unit]);
}

}  // namespace lowtide::core
