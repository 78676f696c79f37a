// Work on IValues with tensors somewhere inside.

#ifndef LOWTIDE_MODELS_VALUES_H_
#define LOWTIDE_MODELS_VALUES_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lowtide::core {

// The functions here throw if tuples, lists, dicts and objects are nested deeper than this.
inline constexpr int kMaxNesting = 200;

// `value` with each tensor replaced by what `change` makes of it. Objects change in place.
c10::IValue MapTensors(const c10::IValue& value,
                       const std::function<at::Tensor(const at::Tensor&)>& change);

// `value` with each thing in its tuples, lists and dicts replaced by what `change` makes of it.
c10::IValue MapLeaves(const c10::IValue& value,
                      const std::function<c10::IValue(const c10::IValue&)>& change);

// In the order that they are written.
std::vector<at::Tensor> TensorsIn(const c10::IValue& value);

// In the words of a SPEC: "8x512:int64", "(2x3, int:4)".
std::string Describe(const c10::IValue& value);

using TensorTest = std::function<bool(const at::Tensor&)>;

// Returns a function that gives `value` back as it is now. Objects, and tensors that are still in
// use then, are restored in place. The copies are kept outside PyTorch's allocators. Tensors that
// pass `skip`, which may be null, are not copied, and come back with what they hold by then.
std::function<c10::IValue()> Preserve(const c10::IValue& value, const TensorTest& skip);

// A 64-bit hash of each tensor's bits, computed on its device. An undefined tensor gives 0.
std::vector<uint64_t> HashTensors(const std::vector<at::Tensor>& tensors);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_VALUES_H_
