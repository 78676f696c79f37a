// Takes back what a step has changed in a model before its optimizer ran.

#ifndef LOWTIDE_MODELS_UNDO_H_
#define LOWTIDE_MODELS_UNDO_H_

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "models/model.h"

namespace lowtide::core {

// Buffers and attributes are always copied, as batch norm's kernels write theirs without a trace.
// Parameters are too large for that: only those are copied that forward or backward has been seen
// to write, as an embedding with max_norm does.
class Undo {
 public:
  explicit Undo(Model& model);

  // Before a step. Without `copy`, the step is only watched, and cannot be taken back.
  void Mark(bool copy);

  // After backward, and before the optimizer.
  void NoteWrites();

  // Puts the model back as it was at Mark. Fails if a parameter was written that was not copied.
  absl::Status Apply();

 private:
  // Changes with a write in place, or when the tensor is given other memory.
  using Stamp = std::pair<int64_t, const void*>;

  struct Parameter {
    std::string name;
    at::Tensor tensor;
    Stamp stamp = {};
    bool written = false;
    bool copied = false;
  };

  static Stamp StampOf(const at::Tensor& tensor);

  Model& model_;
  std::vector<Parameter> parameters_;
  std::function<void()> restore_;
  bool watching_ = false;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_UNDO_H_
