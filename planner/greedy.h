// The two greedy passes that every search is made of. Both look only at the values in `scope`.

#ifndef LOWTIDE_PLANNER_GREEDY_H_
#define LOWTIDE_PLANNER_GREEDY_H_

#include <cstdint>
#include <span>

#include "planner/editor.h"

namespace lowtide::core {

// Makes moves in order of MSPS until the layout fits, and returns whether it does. A move's score
// is the bytes that it frees where the step is over the limit, per second that it adds, as things
// stand when it is picked. Gives up when the editor's work reaches `deadline`.
bool Fit(Editor& editor, std::span<const ValueId> scope, int64_t limit_bytes, int64_t deadline);

// Undoes evictions, or makes them in a cheaper way, as long as the layout fits.
void Cheapen(Editor& editor, std::span<const ValueId> scope, int64_t limit_bytes, int64_t deadline);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_GREEDY_H_
