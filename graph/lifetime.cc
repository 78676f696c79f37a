#include "graph/lifetime.h"

#include <algorithm>

namespace lowtide::core {
namespace {

double CopySeconds(double latency_seconds, double bytes_per_second, int64_t bytes) {
  if (bytes_per_second <= 0) return 0;
  return latency_seconds + static_cast<double>(bytes) / bytes_per_second;
}

void Widen(OpId use, OpId& first, OpId& last) {
  if (!first || use < first) first = use;
  last = std::max(last, use);
}

void NoteUse(const Graph& graph, OpId use, Lifetime& lifetime) {
  const Phase phase = graph[use].phase;
  if (phase == Phase::kBackward) {
    Widen(use, lifetime.first_backward_use, lifetime.last_backward_use);
  } else if (phase != Phase::kOptimizer) {
    Widen(use, lifetime.first_forward_use, lifetime.last_forward_use);
  }
}

}  // namespace

double CopyOutSeconds(const HostLink& link, int64_t bytes) {
  return CopySeconds(link.latency_seconds, link.out_bytes_per_second, bytes);
}

double CopyInSeconds(const HostLink& link, int64_t bytes) {
  return CopySeconds(link.latency_seconds, link.in_bytes_per_second, bytes);
}

std::vector<Lifetime> Lifetimes(const Profile& profile) {
  const Graph& graph = profile.graph;
  std::vector<Lifetime> lifetimes(graph.values.size());
  for (OpId op(0); op < graph.end(); ++op.index) {
    for (const ValueId input : graph[op].inputs) NoteUse(graph, op, lifetimes[input.index]);
    for (const ValueId output : graph[op].outputs) NoteUse(graph, op, lifetimes[output.index]);
  }

  const std::vector<double> done = CumulativeSeconds(profile);
  const HostLink& link = profile.device.link;
  for (size_t i = 0; i < lifetimes.size(); ++i) {
    const Value& value = graph.values[i];
    Lifetime& lifetime = lifetimes[i];
    for (const Span& span : value.unpacked) {
      if (!span.begin || span.begin >= span.end || span.end > graph.end()) continue;
      NoteUse(graph, span.begin, lifetime);
      NoteUse(graph, OpId(span.end.index - 1), lifetime);
    }
    if (lifetime.last_forward_use && lifetime.first_backward_use > lifetime.last_forward_use) {
      const OpId next = lifetime.first_backward_use;
      const double wanted = done[next.index] - graph[next].device_seconds;
      lifetime.idle_seconds = std::max(0.0, wanted - done[lifetime.last_forward_use.index]);
    }
    lifetime.swap_seconds = value.swap_seconds > 0 ? value.swap_seconds
                                                   : CopyOutSeconds(link, value.bytes) +
                                                         CopyInSeconds(link, value.bytes);
  }
  return lifetimes;
}

}  // namespace lowtide::core
