// Errors travel as absl::Status, and become exceptions or exit codes at the edge.
//
// The code says whose fault it is. InvalidArgument and NotFound: wrong usage or unreadable input.
// ResourceExhausted: the budget cannot be met. Anything else: the work failed.

#ifndef LOWTIDE_BASE_STATUS_H_
#define LOWTIDE_BASE_STATUS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define LOWTIDE_RETURN_IF_ERROR(expression)                                 \
  do {                                                                      \
    if (absl::Status lowtide_status = (expression); !lowtide_status.ok()) { \
      return lowtide_status;                                                \
    }                                                                       \
  } while (false)

#define LOWTIDE_JOIN_EXPANDED(a, b) a##b
#define LOWTIDE_JOIN(a, b) LOWTIDE_JOIN_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define LOWTIDE_ASSIGN_OR_RETURN(target, expression)                        \
  auto LOWTIDE_JOIN(lowtide_result, __LINE__) = (expression);               \
  LOWTIDE_RETURN_IF_ERROR(LOWTIDE_JOIN(lowtide_result, __LINE__).status()); \
  target = *std::move(LOWTIDE_JOIN(lowtide_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

#endif  // LOWTIDE_BASE_STATUS_H_
