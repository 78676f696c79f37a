// Searches for the fastest layout inside a limit, and for the lowest one.

#ifndef LOWTIDE_PLANNER_SEARCH_H_
#define LOWTIDE_PLANNER_SEARCH_H_

#include <cstdint>
#include <span>
#include <vector>

#include "graph/plan.h"
#include "planner/editor.h"
#include "planner/layout.h"
#include "planner/simulator.h"
#include "planner/step.h"

namespace lowtide::core {

// A layout, scheduled and simulated. If no layout was found inside the limit, the closest one.
struct Outcome {
  Choices choices;
  std::vector<Action> actions;
  Cost cost;
  bool pages = false;
};

// Whether `a` is closer to fitting than `b`, or fits as well and is faster.
bool IsBetter(const Cost& a, const Cost& b, int64_t limit_bytes);

// One pass of picks by MSPS.
Outcome SearchByMsps(const Step& step, Means means, int64_t limit_bytes);

// Starts from minimum cuts and from `seeds`, and improves the best by local search. The result is
// no worse than any seed.
Outcome SearchFastest(const Step& step, Means means, int64_t limit_bytes, double effort,
                      std::span<const Outcome> seeds = {});

Outcome SearchLowest(const Step& step, Means means, double effort);

// No plan has a lower peak: it is what stays with every value away whenever it could be.
int64_t FloorBytes(const Step& step, Means means);
IdVector<OpId, int64_t> FloorAtEachOp(const Step& step, Means means);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_SEARCH_H_
