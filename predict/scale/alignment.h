// Finds the ops and values of one step in the same step at another size.

#ifndef LOWTIDE_PREDICT_SCALE_ALIGNMENT_H_
#define LOWTIDE_PREDICT_SCALE_ALIGNMENT_H_

#include <vector>

#include "graph/profile.h"

namespace lowtide::core {

// Indexed like the first graph; none where the second has no counterpart.
struct Alignment {
  std::vector<OpId> ops;
  std::vector<ValueId> values;
};

// The two may differ here and there, as when a reshape has to copy at one size only.
Alignment Align(const Graph& graph, const Graph& other);

// A probe, with where the ops and values of the largest probe are in it.
struct AlignedProbe {
  double batch = 0;
  const Profile* profile = nullptr;
  Alignment alignment;

  // Null if it has no counterpart here.
  const Op* Find(OpId id) const {
    const OpId own = alignment.ops[id.index];
    return own ? &profile->graph[own] : nullptr;
  }
  const Value* Find(ValueId id) const {
    const ValueId own = alignment.values[id.index];
    return own ? &profile->graph[own] : nullptr;
  }
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_SCALE_ALIGNMENT_H_
