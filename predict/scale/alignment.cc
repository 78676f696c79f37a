#include "predict/scale/alignment.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "absl/hash/hash.h"

namespace lowtide::core {
namespace {

using Keys = std::span<const size_t>;

// The most ops that are passed over, on both sides together, to get back in step.
constexpr size_t kMostSkipped = 64;
// How far ahead candidates for that are compared.
constexpr size_t kLookahead = 4;

std::vector<size_t> KeysOf(const Graph& graph) {
  std::vector<size_t> keys;
  keys.reserve(graph.ops.size());
  for (const Op& op : graph.ops) {
    keys.push_back(absl::HashOf(op.name, op.signature, op.phase, op.module, op.source));
  }
  return keys;
}

size_t CommonRun(Keys a, Keys b) {
  const size_t most = std::min({a.size(), b.size(), kLookahead});
  return std::ranges::mismatch(a.first(most), b.first(most)).in1 - a.begin();
}

// How many to pass over in each. Every op agreed on after that is worth two passed over.
std::pair<size_t, size_t> Skips(Keys a, Keys b) {
  std::pair<size_t, size_t> best(1, 1);
  std::optional<int64_t> best_worth;
  for (size_t skipped = 1; skipped <= kMostSkipped; ++skipped) {
    for (size_t in_a = 0; in_a <= skipped; ++in_a) {
      const size_t in_b = skipped - in_a;
      if (in_a >= a.size() || in_b >= b.size() || a[in_a] != b[in_b]) continue;
      const auto run = static_cast<int64_t>(CommonRun(a.subspan(in_a), b.subspan(in_b)));
      const int64_t worth = 2 * run - static_cast<int64_t>(skipped);
      if (best_worth >= worth) continue;
      best_worth = worth;
      best = {in_a, in_b};
    }
  }
  return best;
}

void Pair(const Graph& graph, const std::vector<ValueId>& ours, const Graph& other,
          const std::vector<ValueId>& theirs, Alignment& alignment) {
  if (ours.size() != theirs.size()) return;
  for (size_t i = 0; i < ours.size(); ++i) {
    const Value& a = graph[ours[i]];
    const Value& b = other[theirs[i]];
    ValueId& found = alignment.values[ours[i].index];
    if (!found && a.dtype == b.dtype && !a.producer == !b.producer) found = theirs[i];
  }
}

}  // namespace

Alignment Align(const Graph& graph, const Graph& other) {
  Alignment alignment{.ops = std::vector<OpId>(graph.ops.size()),
                      .values = std::vector<ValueId>(graph.values.size())};
  const std::vector<size_t> ours = KeysOf(graph);
  const std::vector<size_t> theirs = KeysOf(other);
  for (size_t i = 0, j = 0; i < ours.size() && j < theirs.size();) {
    if (ours[i] != theirs[j]) {
      const auto [in_ours, in_theirs] = Skips(Keys(ours).subspan(i), Keys(theirs).subspan(j));
      i += in_ours;
      j += in_theirs;
      continue;
    }
    alignment.ops[i] = OpId(static_cast<int64_t>(j));
    Pair(graph, graph.ops[i].outputs, other, other.ops[j].outputs, alignment);
    // What was there before the step is known by the op that first reads it.
    const auto given = [](const Graph& from, const Op& op) {
      std::vector<ValueId> inputs = op.inputs;
      std::erase_if(inputs, [&](ValueId id) { return static_cast<bool>(from[id].producer); });
      return inputs;
    };
    Pair(graph, given(graph, graph.ops[i]), other, given(other, other.ops[j]), alignment);
    ++i;
    ++j;
  }
  return alignment;
}

}  // namespace lowtide::core
