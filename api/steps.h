// What the Python module shares with the public C++ interface to running steps.

#ifndef LOWTIDE_API_STEPS_H_
#define LOWTIDE_API_STEPS_H_

#include <functional>
#include <optional>

#include "govern/limit.h"
#include "lowtide/lowtide.h"
#include "profiler/subject.h"

namespace lowtide::core {

// Throws for whatever can be told to be wrong before the first step. `plan` stands in for the path.
LimitOptions ParseOptions(const Options& options, const std::optional<lowtide::Plan>& plan);

lowtide::Profile ProfileSubject(const std::function<void()>& step, const Subject& subject,
                                const lowtide::ProfileOptions& options);

}  // namespace lowtide::core

#endif  // LOWTIDE_API_STEPS_H_
