// Minimum cuts, by Dinic's maximum flow.

#ifndef LOWTIDE_PLANNER_FLOW_H_
#define LOWTIDE_PLANNER_FLOW_H_

#include <cstdint>
#include <vector>

namespace lowtide::core {

class FlowNetwork {
 public:
  static constexpr int kSource = 0;
  static constexpr int kSink = 1;

  int AddNode();
  // The capacity may be infinite, as long as some cut is not.
  void AddEdge(int from, int to, double capacity);

  // Finds the minimum cut with the fewest nodes on the source's side. Returns the edges looked at.
  int64_t Cut();
  bool OnSourceSide(int node) const { return depth_[node] >= 0; }

 private:
  struct Edge {
    int to = 0;
    int next = -1;  // Of the same node.
    double room = 0;
  };

  void Layer();
  void Saturate();

  std::vector<int> first_ = {-1, -1};
  std::vector<Edge> edges_;  // In pairs: an edge, then its reverse.
  std::vector<int> depth_;
  int64_t visits_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_FLOW_H_
