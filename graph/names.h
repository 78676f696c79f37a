// The one word for each enumerator, the same in files, flags and reports.

#ifndef LOWTIDE_GRAPH_NAMES_H_
#define LOWTIDE_GRAPH_NAMES_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "graph/graph.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

std::string Name(Phase phase);
std::string Name(Kind kind);
std::string Name(Paging paging);
std::string Name(ProfileMode mode);
std::string Name(Verb verb);
std::string Name(Method method);
std::string Name(Strategy strategy);

// "bf16[8,512], bf16[512,64]", and after the eighth, "and 3 more".
std::string ArgumentsText(const Op& op);

// The inverse of Name, for each of its types. The error lists the words that it takes.
template <typename Enum>
absl::StatusOr<Enum> ParseName(std::string_view text);

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_NAMES_H_
