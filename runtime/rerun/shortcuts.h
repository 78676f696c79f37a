// Cheaper ways to a value than running its op again, with the same bits.

#ifndef LOWTIDE_RUNTIME_RERUN_SHORTCUTS_H_
#define LOWTIDE_RUNTIME_RERUN_SHORTCUTS_H_

#include <ATen/core/ivalue.h>

#include <memory>

#include "runtime/hooks/dispatcher.h"
#include "runtime/rerun/recipe.h"

namespace lowtide::core {

// A recipe for the first result of a call that has just returned, or null if none is cheaper than
// `whole`, the call's own.
std::shared_ptr<Recipe> FindShortcut(const Call& call, c10::ArrayRef<c10::IValue> arguments,
                                     const Recipe& whole, const TrackedPtr& value,
                                     Recipe::Find find);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_RERUN_SHORTCUTS_H_
