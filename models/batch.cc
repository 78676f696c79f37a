#include "models/batch.h"

#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"

namespace lowtide::core {
namespace {

using c10::IValue;

std::optional<Batch> WithoutLabels(const c10::impl::GenericDict& dict) {
  for (const char* name : {"labels", "label", "targets", "target", "y"}) {
    for (const auto& entry : dict) {
      const IValue& key = entry.key();
      if (!key.isString() || absl::AsciiStrToLower(key.toStringRef()) != name) continue;
      c10::impl::GenericDict rest = dict.copy();
      std::ignore = rest.erase(key);
      return Batch{.arguments = {rest}, .targets = {entry.value()}};
    }
  }
  return std::nullopt;
}

// The ways to take a target out of `parts`, the likeliest first.
std::vector<Batch> WithTargets(const std::vector<IValue>& parts) {
  if (parts.size() > 1) {
    return {{.arguments = {parts.begin(), parts.end() - 1}, .targets = {parts.back()}}};
  }
  if (parts.empty() || !parts[0].isGenericDict()) return {};
  const std::optional<Batch> by_name = WithoutLabels(parts[0].toGenericDict());
  if (!by_name) return {};
  // A lone "image" is the model's argument, whatever that is called.
  const c10::impl::GenericDict rest = by_name->arguments[0].toGenericDict();
  if (rest.size() != 1) return {*by_name};
  return {*by_name, {.arguments = {rest.begin()->value()}, .targets = by_name->targets}};
}

}  // namespace

absl::StatusOr<Batch> SplitBatch(const Model& model, const std::vector<IValue>& parts,
                                 bool needs_target) {
  std::vector<Batch> readings = WithTargets(parts);
  if (!needs_target || readings.empty()) {
    readings.insert(readings.begin(),
                    {.arguments = parts, .targets = {}, .in_doubt = !readings.empty()});
  }
  absl::Status first_failure;
  for (Batch& reading : readings) {
    absl::StatusOr<std::vector<IValue>> bound = model.Bind(std::move(reading.arguments));
    if (bound.ok()) return Batch{*std::move(bound), std::move(reading.targets), reading.in_doubt};
    first_failure.Update(bound.status());
  }
  return first_failure;
}

}  // namespace lowtide::core
