#include "predict/cost/card.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/csv.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"

namespace lowtide::core::cost {
namespace {

enum Column : uint8_t {
  kDevice,
  kAlso,
  kMemory,
  kBandwidth,
  kFloat32,
  kTf32,
  kFloat16,
  kBfloat16,
  kMultiprocessors,
  kClock,
  kCache,
  kWatts,
  kLink,
};
constexpr auto kColumns = std::to_array<CsvColumn>({
    {"device"},
    {"also", false},
    {"memory_gb"},
    {"bandwidth_gb_s"},
    {"float32_gflops"},
    {"tf32_gflops", false},
    {"float16_gflops", false},
    {"bfloat16_gflops", false},
    {"multiprocessors"},
    {"clock_mhz"},
    {"l2_mb"},
    {"watts", false},
    {"link_gb_s", false},
});

std::string Key(std::string_view name) {
  std::string key = absl::StrReplaceAll(absl::AsciiStrToLower(std::string(name)),
                                        {{"nvidia", ""}, {"tesla", ""}, {"geforce", ""}});
  std::erase_if(
      key, [](char letter) { return absl::ascii_isspace(letter) || absl::ascii_ispunct(letter); });
  return key;
}

absl::StatusOr<Card> ReadCard(const CsvRow& row) {
  constexpr double kMostFigure = 1e9;
  if (Key(row.cells[kDevice]).empty()) return absl::InvalidArgumentError("device has no name");
  std::array<double, kColumns.size()> number{};
  for (size_t column = kMemory; column < kColumns.size(); ++column) {
    LOWTIDE_ASSIGN_OR_RETURN(number[column], row.Positive(column));
    if (number[column] >= kMostFigure) {
      return absl::InvalidArgumentError(
          absl::StrCat(std::string(kColumns[column].name), " is too large for its unit"));
    }
  }
  // The driver keeps about this much.
  const double kept_gib = std::min(std::max(0.5, number[kMemory] / 100), number[kMemory] / 2);
  return Card{
      .name = row.cells[kDevice],
      .also = absl::StrSplit(row.cells[kAlso], '/', absl::SkipWhitespace()),
      .capacity_bytes = static_cast<int64_t>((number[kMemory] - kept_gib) * kGiB),
      .bytes_per_second = number[kBandwidth] * 1e9,
      .flops_per_second = {number[kFloat32] * 1e9, number[kTf32] * 1e9, number[kFloat16] * 1e9,
                           number[kBfloat16] * 1e9},
      .multiprocessors = number[kMultiprocessors],
      .hertz = number[kClock] * 1e6,
      .cache_bytes = number[kCache] * kMiB,
      .watts = number[kWatts],
      .link_bytes_per_second = number[kLink] * 1e9,
  };
}

// CPUs have no data sheets here. This one sets the scale, and their samples say the rest.
Card NominalCpu(std::string_view name) {
  return {.name = std::string(name),
          .also = {},
          .bytes_per_second = 20e9,
          .flops_per_second = {100e9},
          .multiprocessors = 4,
          .hertz = 3e9,
          .cache_bytes = 32 * kMiB};
}

}  // namespace

absl::StatusOr<Cards> Cards::Load(const std::vector<std::string>& paths) {
  Cards cards;
  const auto add = [&cards](const CsvRow& row) {
    LOWTIDE_ASSIGN_OR_RETURN(cards.cards_.emplace_back(), ReadCard(row));
    return absl::OkStatus();
  };
  for (const std::string& path : paths) {
    LOWTIDE_ASSIGN_OR_RETURN(const std::string text, ReadText(path));
    LOWTIDE_RETURN_IF_ERROR(ReadCsv(text, path, kColumns, add));
  }
  LOWTIDE_RETURN_IF_ERROR(ReadCsv(ShippedCards(), "cards.csv", kColumns, add));
  return cards;
}

absl::StatusOr<Card> Cards::Find(std::string_view name) const {
  const std::string key = Key(name);
  const auto matches = [&key](const std::string& other) { return Key(other) == key; };
  for (const Card& card : cards_) {
    if (matches(card.name)) return card;
  }
  for (const Card& card : cards_) {
    // By its full name, so that a user's file can replace the card behind a short one.
    if (std::ranges::any_of(card.also, matches)) return Find(card.name);
  }
  if (name.starts_with(kCpuPrefix)) return NominalCpu(name);
  const auto append_name = [](std::string* text, const Card& card) { *text += card.name; };
  return absl::NotFoundError(absl::StrCat(
      "Unknown device '", std::string(name),
      "'. These are known: ", absl::StrJoin(cards_, ", ", append_name),
      ".\nTo add one, pass --cards with a CSV file that has the columns device, memory_gb, "
      "bandwidth_gb_s, float32_gflops, multiprocessors, clock_mhz and l2_mb."));
}

}  // namespace lowtide::core::cost
