// What is in memory, and when.

#ifndef LOWTIDE_REPORT_MEMORY_H_
#define LOWTIDE_REPORT_MEMORY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/plan.h"

namespace lowtide::core {

// Bytes by Kind, and last what the allocator counts beyond the values: mostly ops' workspaces.
inline constexpr size_t kWorkspace = static_cast<size_t>(Kind::kTemporary) + 1;
using KindBytes = std::array<int64_t, kWorkspace + 1>;

// The word for a position in KindBytes.
std::string KindName(size_t kind);

// Whether the profile measured memory.
bool HasMemory(const Graph& graph);

// The first op with the highest peak; none if there are no ops.
OpId PeakOp(const Graph& graph);

// The ops during which plain PyTorch has the value. Versions of one storage do not overlap.
Span PlainSpan(const Graph& graph, const Value& value);

// Whether `value` takes memory during `op` only because autograd saved it, so a plan could evict
// it.
bool IsEvictable(const Value& value, OpId op);

// For each value, the ops during which it is on the device under `actions`, in order.
std::vector<std::vector<Span>> Residence(const Graph& graph, std::span<const Action> actions);

// For each op, what makes up `peak_bytes[op]` under `actions`.
std::vector<KindBytes> MemoryByKind(const Graph& graph, std::span<const Action> actions,
                                    std::span<const int64_t> peak_bytes);

// The same for the unplanned step.
std::vector<KindBytes> MemoryByKind(const Graph& graph);

struct Peak {
  OpId op;
  int64_t bytes = 0;
  KindBytes by_kind = {};
  int64_t evictable_bytes = 0;
};

// Of the unplanned step; all zero if there are no ops.
Peak DescribePeak(const Graph& graph);

// From the first op whose peak is over the budget to the last one, if there are any.
std::optional<Span> OverBudget(const Graph& graph, int64_t budget_bytes);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_MEMORY_H_
