// Opens a model file of any kind.

#ifndef LOWTIDE_MODELS_OPEN_H_
#define LOWTIDE_MODELS_OPEN_H_

#include <memory>

#include "absl/status/statusor.h"
#include "models/model.h"

namespace lowtide::core {

// Opens TorchScript itself, and hands `.pt2` files and `file.py:function` to `open_python_model`,
// which may be null.
absl::StatusOr<std::unique_ptr<Model>> OpenModel(const ModelSource& source,
                                                 const ModelOpener& open_python_model);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_OPEN_H_
