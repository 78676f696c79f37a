// Searches for the fastest layout inside a limit, and for the lowest one.
//
// 1. A minimum cut (cut.h) gives a first layout. Identical blocks all flip at one price, so it
//    takes the leaner cut for just enough of the first ones.
// 2. A cut may chain reruns through the whole model, which brings everything back at once. So cuts
//    are also tried with forward split at 1, 3, 7 and more of its narrowest places.
// 3. While any op is over the limit, the move that frees the most bytes there per second added
//    (MSPS) is made. A move is scored by making it, so its score includes all earlier picks.
// 4. Evictions that are not needed are undone, the dearest per byte first.
// 5. Seeded random moves are repaired by 3 and 4, and the simulator decides whether they stay.
//
// The search counts its work, not time, so the same inputs give the same plan. It stops within 0.1%
// of the lower bound. Cuts see one peak only: others are left to 3 and 5.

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
