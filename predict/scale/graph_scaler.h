// The shapes and the memory of a step at any batch size.

#ifndef LOWTIDE_PREDICT_SCALE_GRAPH_SCALER_H_
#define LOWTIDE_PREDICT_SCALE_GRAPH_SCALER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "predict/scale/alignment.h"
#include "predict/scale/growth.h"
#include "predict/scale/shape_laws.h"

namespace lowtide::core {

// A value stops growing here: beyond any device, and low enough that a million can be added up.
inline constexpr int64_t kMostScaledBytes = int64_t{1} << 42;

// Each dimension of each tensor gets a law of its own, and bytes follow from shapes. Memory at an
// op is then the values that are alive there, so the peak moves to whichever op it falls on.
class GraphScaler {
 public:
  explicit GraphScaler(std::span<const AlignedProbe> probes);

  // Gives the largest probe's graph the shapes and bytes of another batch size.
  void Scale(int64_t batch, Graph& graph) const;

  // The highest power of the batch size in any value's bytes; 0 if nothing grows.
  int degree() const { return degree_; }
  // The power of it in the size of the inputs: 1 for a batch or a length, 3 for a cube's side.
  int input_degree() const { return input_degree_; }
  // Shapes come out whole only for batch sizes that differ from a probe's by a multiple of this.
  int64_t stride() const { return shapes_.stride(); }
  // Of the bytes that grow, the share in shapes that follow no exact law.
  double inexact_share() const { return inexact_share_; }

 private:
  struct ValueLaw {
    ShapeLaws::Shape shape;
    int64_t element_bytes = 0;  // 0 if the storage is not just the shape's elements.
    Growth bytes;               // Used only then.
  };
  struct OpLaw {
    std::vector<ShapeLaws::Shape> arguments;
    Growth unseen;     // What the allocator counts at its start beyond all values.
    Growth workspace;  // Its peak beyond its start and its outputs.
  };

  ValueLaw FitValue(std::span<const AlignedProbe> probes, ValueId id);
  void FitOps(std::span<const AlignedProbe> probes);
  void Summarize(const Graph& graph);
  int DegreeOf(ValueId id) const;

  int64_t block_bytes_;
  ShapeLaws shapes_;
  std::vector<ValueLaw> values_;
  std::vector<OpLaw> ops_;
  int degree_ = 0;
  int input_degree_ = 1;
  double inexact_share_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_SCALE_GRAPH_SCALER_H_
