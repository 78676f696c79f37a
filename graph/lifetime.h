// When each value is used, how long it sits idle, and what moving it would take.

#ifndef LOWTIDE_GRAPH_LIFETIME_H_
#define LOWTIDE_GRAPH_LIFETIME_H_

#include <cstdint>
#include <vector>

#include "graph/graph.h"
#include "graph/profile.h"

namespace lowtide::core {

// An op uses a value if it makes it, reads it, or runs while backward has it unpacked. The loss
// counts as forward. A use that there is none of is "none".
struct Lifetime {
  OpId first_forward_use;
  OpId last_forward_use;
  OpId first_backward_use;
  OpId last_backward_use;
  // From the end of the last use in forward to the start of the first in backward; 0 without both.
  double idle_seconds = 0;
  // One copy out plus one copy in: as measured, or else from the link's speed.
  double swap_seconds = 0;
};

// Indexed by ValueId.
std::vector<Lifetime> Lifetimes(const Profile& profile);

// The time of one copy; 0 if the link's speed is unknown.
double CopyOutSeconds(const HostLink& link, int64_t bytes);
double CopyInSeconds(const HostLink& link, int64_t bytes);

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_LIFETIME_H_
