#include "graph/op_times.h"

#include <array>
#include <cstdlib>
#include <optional>

#include "absl/strings/str_split.h"
#include "base/json.h"

namespace lowtide::core {
namespace {

constexpr int kCacheVersion = 1;
constexpr std::array kKeyFields = {
    std::pair{"op", &OpKey::op},
    std::pair{"arguments", &OpKey::arguments},
    std::pair{"settings", &OpKey::settings},
    std::pair{"device", &OpKey::device},
    std::pair{"torch_version", &OpKey::torch_version},
};

std::optional<std::pair<OpKey, double>> ParseLine(absl::string_view line) {
  Json json = Json::parse(line.begin(), line.end(), nullptr, /*allow_exceptions=*/false);
  if (!json.is_object() || json["format_version"] != kCacheVersion) return std::nullopt;
  if (!json["seconds"].is_number() || json["seconds"] < 0) return std::nullopt;
  OpKey key;
  for (const auto& [name, field] : kKeyFields) {
    if (!json[name].is_string()) return std::nullopt;
    key.*field = json[name].get<std::string>();
  }
  return std::pair(std::move(key), json["seconds"].get<double>());
}

}  // namespace

std::vector<TensorType> OpKey::tensors() const {
  std::vector<TensorType> types;
  for (const std::string_view word : absl::StrSplit(arguments, absl::ByAnyChar(" ("))) {
    if (auto type = ParseTensorType(word)) types.push_back(*std::move(type));
  }
  return types;
}

int64_t OpKey::first_listed() const {
  const size_t list = arguments.find('(');
  return list == std::string::npos ? 0 : std::strtoll(&arguments[list + 1], nullptr, 10);
}

std::vector<std::pair<OpKey, double>> ParseOpTimes(std::string_view text) {
  std::vector<std::pair<OpKey, double>> times;
  const absl::string_view lines(text.data(), text.size());
  for (const absl::string_view line : absl::StrSplit(lines, '\n', absl::SkipEmpty())) {
    if (auto parsed = ParseLine(line)) times.push_back(*std::move(parsed));
  }
  return times;
}

std::string FormatOpTime(const OpKey& key, double seconds) {
  Json json = {{"format_version", kCacheVersion}, {"seconds", seconds}};
  for (const auto& [name, field] : kKeyFields) json[name] = key.*field;
  // The newline comes first, to end any line that a killed writer left unfinished.
  return "\n" + Dump(json);
}

}  // namespace lowtide::core
