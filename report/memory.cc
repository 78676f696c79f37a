#include "report/memory.h"

#include <algorithm>

#include "graph/names.h"

namespace lowtide::core {
namespace {

size_t Position(OpId op) { return static_cast<size_t>(op.index); }

// Follows one value through a plan's actions.
class Stay {
 public:
  Stay(const Graph& graph, const Value& value)
      : plain_(PlainSpan(graph, value)),
        since_(plain_.begin),
        until_(plain_.end),
        end_(graph.end()) {}

  void Apply(const Action& action, std::vector<Span>& spans) {
    switch (action.verb) {
      case Verb::kOffload:
        break;
      case Verb::kHold:
        held_ = true;
        until_ = end_;
        break;
      case Verb::kDrop:
        Leave(action.op, spans);
        break;
      case Verb::kPrefetch:
      case Verb::kRecompute:
        // With no drop before it, the last step has left the value on the host.
        if (action.verb == Verb::kRecompute) Leave(action.op, spans);
        since_ = action.op;
        until_ = held_ ? end_ : std::max(plain_.end, action.op);
        if (action.op >= plain_.end) until_ = end_;  // Back only for reruns, until kRelease.
        break;
      case Verb::kRelease:
        held_ = false;
        until_ = std::max(plain_.end, action.op);
        break;
    }
  }

  void Leave(OpId op, std::vector<Span>& spans) {
    const OpId until = std::min(op, until_);
    if (since_ && since_ < until) spans.push_back({since_, until});
    since_ = OpId();
  }

 private:
  Span plain_;
  OpId since_;  // None while it is off the device.
  OpId until_;  // Where it goes if no action comes first.
  OpId end_;
  bool held_ = false;
};

}  // namespace

std::string KindName(size_t kind) {
  return kind == kWorkspace ? "workspace" : Name(static_cast<Kind>(kind));
}

bool HasMemory(const Graph& graph) {
  return std::ranges::any_of(graph.ops, [](const Op& op) { return op.peak_bytes > 0; });
}

OpId PeakOp(const Graph& graph) {
  if (graph.ops.empty()) return {};
  return OpId(std::ranges::max_element(graph.ops, {}, &Op::peak_bytes) - graph.ops.begin());
}

Span PlainSpan(const Graph& graph, const Value& value) {
  const OpId begin(value.producer ? value.producer.index + (value.overwrites ? 1 : 0) : 0);
  return {begin, std::max(begin, value.freed ? value.freed : graph.end())};
}

bool IsEvictable(const Value& value, OpId op) {
  const auto covers = [op](const Span& span) { return span.begin <= op && op < span.end; };
  return value.saved && value.released && value.released <= op &&
         std::ranges::none_of(value.unpacked, covers);
}

std::vector<std::vector<Span>> Residence(const Graph& graph, std::span<const Action> actions) {
  std::vector<Stay> stays;
  stays.reserve(graph.values.size());
  for (const Value& value : graph.values) stays.emplace_back(graph, value);
  std::vector<std::vector<Span>> spans(stays.size());
  for (const Action& action : actions) {
    const auto i = static_cast<size_t>(action.value.index);
    stays[i].Apply(action, spans[i]);
  }
  for (size_t i = 0; i < stays.size(); ++i) stays[i].Leave(graph.end(), spans[i]);
  return spans;
}

std::vector<KindBytes> MemoryByKind(const Graph& graph, std::span<const Action> actions,
                                    std::span<const int64_t> peak_bytes) {
  std::vector<KindBytes> changes(graph.ops.size() + 1);
  const std::vector<std::vector<Span>> residence = Residence(graph, actions);
  for (size_t i = 0; i < residence.size(); ++i) {
    const Value& value = graph.values[i];
    const auto kind = static_cast<size_t>(value.kind);
    for (const Span& span : residence[i]) {
      changes[Position(span.begin)][kind] += value.bytes;
      changes[Position(span.end)][kind] -= value.bytes;
    }
  }

  std::vector<KindBytes> memory(graph.ops.size());
  KindBytes live = {};
  for (size_t op = 0; op < memory.size(); ++op) {
    // The allocator's count has the last word: an op can free one value before it makes the next.
    int64_t left = peak_bytes[op];
    for (size_t kind = 0; kind < kWorkspace; ++kind) {
      live[kind] += changes[op][kind];
      memory[op][kind] = std::min(live[kind], left);
      left -= memory[op][kind];
    }
    memory[op][kWorkspace] = left;
  }
  return memory;
}

std::vector<KindBytes> MemoryByKind(const Graph& graph) {
  std::vector<int64_t> peak_bytes;
  peak_bytes.reserve(graph.ops.size());
  for (const Op& op : graph.ops) peak_bytes.push_back(op.peak_bytes);
  return MemoryByKind(graph, {}, peak_bytes);
}

Peak DescribePeak(const Graph& graph) {
  Peak peak{.op = PeakOp(graph)};
  if (!peak.op) return peak;
  peak.bytes = graph[peak.op].peak_bytes;
  peak.by_kind = MemoryByKind(graph)[Position(peak.op)];
  for (const Value& value : graph.values) {
    const Span span = PlainSpan(graph, value);
    if (span.begin <= peak.op && peak.op < span.end && IsEvictable(value, peak.op)) {
      peak.evictable_bytes += value.bytes;
    }
  }
  return peak;
}

std::optional<Span> OverBudget(const Graph& graph, int64_t budget_bytes) {
  std::optional<Span> interval;
  for (OpId id(0); id < graph.end(); ++id.index) {
    if (graph[id].peak_bytes <= budget_bytes) continue;
    interval = Span{interval ? interval->begin : id, OpId(id.index + 1)};
  }
  return interval;
}

}  // namespace lowtide::core
