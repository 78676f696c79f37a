// Fits a user's inputs to the signature of a TorchScript method.

#ifndef LOWTIDE_MODELS_BINDING_H_
#define LOWTIDE_MODELS_BINDING_H_

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lowtide::core {

// "forward(Tensor x, int steps=4) -> Tensor", without `self`.
std::string SignatureText(const c10::FunctionSchema& method);

// One value for each argument after `self`, defaults included. A tuple argument takes as many
// inputs as it has parts, a list argument takes the tensors in a row, and a dict that no argument
// takes is matched to the arguments by name.
absl::StatusOr<std::vector<c10::IValue>> BindArguments(const c10::FunctionSchema& method,
                                                       std::vector<c10::IValue> inputs);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_BINDING_H_
