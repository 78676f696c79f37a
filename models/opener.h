// Apart from models/model.h, so that passing an opener along does not bring in LibTorch.

#ifndef LOWTIDE_MODELS_OPENER_H_
#define LOWTIDE_MODELS_OPENER_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"

namespace lowtide::core {

class Model;
struct ModelSource;

// Errors follow base/status.h.
using ModelOpener = std::function<absl::StatusOr<std::unique_ptr<Model>>(const ModelSource&)>;

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_OPENER_H_
