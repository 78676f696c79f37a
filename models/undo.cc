#include "models/undo.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"

namespace lowtide::core {

Undo::Undo(Model& model) : model_(model) {
  for (const NamedTensor& named : model.Tensors()) {
    if (named.kind == Kind::kParameter)
      parameters_.push_back({named.name, at::Tensor(named.tensor)});
  }
}

Undo::Stamp Undo::StampOf(const at::Tensor& tensor) {
  return {tensor._version(),
          tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr};
}

void Undo::Mark(bool copy) {
  restore_ = nullptr;
  watching_ = true;
  absl::flat_hash_set<const c10::TensorImpl*> skipped;
  for (Parameter& parameter : parameters_) {
    parameter.stamp = StampOf(parameter.tensor);
    parameter.copied = parameter.written;
    if (!parameter.copied) skipped.insert(parameter.tensor.unsafeGetTensorImpl());
  }
  if (!copy) return;
  restore_ = model_.Snapshot(
      [&](const at::Tensor& tensor) { return skipped.contains(tensor.unsafeGetTensorImpl()); });
}

void Undo::NoteWrites() {
  if (!std::exchange(watching_, false)) return;
  for (Parameter& parameter : parameters_) {
    parameter.written |= parameter.stamp != StampOf(parameter.tensor);
  }
}

absl::Status Undo::Apply() {
  NoteWrites();
  for (const Parameter& parameter : parameters_) {
    if (!parameter.written || parameter.copied) continue;
    return absl::DataLossError(absl::StrCat("The step that failed wrote to the parameter ",
                                            parameter.name, ", as no step before it had."));
  }
  restore_();
  return absl::OkStatus();
}

}  // namespace lowtide::core
