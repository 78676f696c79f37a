// Tells which of the cost model's ops a call of PyTorch's is.

#ifndef LOWTIDE_PREDICT_COST_RECOGNIZE_H_
#define LOWTIDE_PREDICT_COST_RECOGNIZE_H_

#include <optional>

#include "graph/graph.h"
#include "graph/op_times.h"
#include "predict/cost/card.h"
#include "predict/cost/workload.h"

namespace lowtide::core::cost {

// What WorkloadOf takes. An op that the model does not know is "other", with the bytes that it
// moves; one that moves none, such as an allocation, has no shape.
std::optional<OpShape> Recognize(const Graph& graph, const Op& op);

// The same for an entry of the op cache. That lists no results, so unknown ops have no shape.
std::optional<OpShape> RecognizeCached(const OpKey& key);

// A profile does not say whether TF32 was allowed, but a product faster than float32's rate does.
bool UsesTf32(const Graph& graph, const Card& card);

// Changes the dtype of a float32 matrix product.
void AllowTf32(OpShape& shape);

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_RECOGNIZE_H_
