#include "planner/flow.h"

#include <algorithm>
#include <limits>

namespace lowtide::core {
namespace {

int Reverse(int edge) { return edge % 2 == 0 ? edge + 1 : edge - 1; }

}  // namespace

int FlowNetwork::AddNode() {
  first_.push_back(-1);
  return static_cast<int>(first_.size()) - 1;
}

void FlowNetwork::AddEdge(int from, int to, double capacity) {
  const int edge = static_cast<int>(edges_.size());
  edges_.push_back({to, first_[from], capacity});
  edges_.push_back({from, first_[to], 0});
  first_[from] = edge;
  first_[to] = edge + 1;
}

int64_t FlowNetwork::Cut() {
  for (Layer(); OnSourceSide(kSink); Layer()) Saturate();
  return visits_;
}

// Numbers the nodes by their distance from the source. Paths of every length that reach the sink
// are then used in one phase, which keeps the phases few on deep networks.
void FlowNetwork::Layer() {
  depth_.assign(first_.size(), -1);
  depth_[kSource] = 0;
  std::vector<int> queue = {kSource};
  for (size_t head = 0; head < queue.size(); ++head) {
    const int node = queue[head];
    for (int edge = first_[node]; edge >= 0; edge = edges_[edge].next, ++visits_) {
      const int to = edges_[edge].to;
      if (edges_[edge].room <= 0 || depth_[to] >= 0) continue;
      depth_[to] = depth_[node] + 1;
      if (to != kSink) queue.push_back(to);
    }
  }
}

void FlowNetwork::Saturate() {
  std::vector<int> current = first_;
  std::vector<int> path;
  while (true) {
    const int node = path.empty() ? kSource : edges_[path.back()].to;
    if (node == kSink) {
      double flow = std::numeric_limits<double>::infinity();
      for (const int edge : path) flow = std::min(flow, edges_[edge].room);
      for (const int edge : path) {
        edges_[edge].room -= flow;
        edges_[Reverse(edge)].room += flow;
      }
      visits_ += std::ssize(path);
      path.erase(std::ranges::find_if(path, [&](int edge) { return edges_[edge].room <= 0; }),
                 path.end());
      continue;
    }
    int& edge = current[node];
    for (; edge >= 0; edge = edges_[edge].next, ++visits_) {
      const Edge& next = edges_[edge];
      if (next.room > 0 && (next.to == kSink || depth_[next.to] == depth_[node] + 1)) break;
    }
    if (edge >= 0) {
      path.push_back(edge);
    } else if (path.empty()) {
      return;
    } else {
      depth_[node] = -1;
      path.pop_back();
    }
  }
}

}  // namespace lowtide::core
