#include "runtime/shortage.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "graph/tensor_type.h"

namespace lowtide::core {
namespace {

constexpr int kLargestShown = 5;

struct Alike {
  std::string label;
  int64_t count = 0;
  int64_t bytes = 0;
};

std::string LabelOf(const BufferPtr& buffer, const Observer& observer) {
  if (buffer->dtype == c10::ScalarType::Undefined) return FormatBytes(buffer->bytes);
  const TensorType type = {ParseDtype(c10::toString(buffer->dtype)),
                           {buffer->sizes.begin(), buffer->sizes.end()}};
  const std::string source = observer.SourceOf(buffer);
  return absl::StrCat(TypeText(type), source.empty() ? "" : " from ", source);
}

std::string Largest(std::span<const BufferPtr> buffers, const Observer& observer) {
  std::map<std::string, Alike> by_label;
  for (const BufferPtr& buffer : buffers) {
    const std::string label = LabelOf(buffer, observer);
    Alike& alike = by_label.try_emplace(label, Alike{label}).first->second;
    ++alike.count;
    alike.bytes += buffer->bytes;
  }
  std::vector<Alike> groups;
  groups.reserve(by_label.size());
  for (auto& [label, alike] : by_label) groups.push_back(std::move(alike));
  std::ranges::stable_sort(groups, std::greater(), &Alike::bytes);
  std::string text = groups.empty() ? "" : "\nThe largest tensors are:";
  for (const Alike& alike : groups | std::views::take(kLargestShown)) {
    absl::StrAppend(&text, "\n  ", FormatBytes(alike.bytes), ": ", alike.count, " x ", alike.label);
  }
  return text;
}

}  // namespace

std::string ShortageText(const HostHeap::Usage& host, std::span<const BufferPtr> buffers,
                         const Observer& observer) {
  const bool by_choice = host.limited_by_user && host.failure.ok();
  return absl::StrCat(
      "Lowtide has ", FormatBytes(host.used_bytes), " on the host, of the ",
      FormatBytes(host.limit_bytes), " that it may take there.", host.failure.ok() ? "" : " ",
      host.failure.message(), Largest(buffers, observer), "\n",
      by_choice ? "Raise the host limit" : "Free some of the host's memory",
      ", or need less: a smaller batch with more accumulation, shorter sequences, 16-bit weights, "
      "or an 8-bit optimizer.");
}

}  // namespace lowtide::core
