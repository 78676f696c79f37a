// A random op's draw from its generator, which can be made again.

#ifndef LOWTIDE_RUNTIME_RERUN_DRAW_H_
#define LOWTIDE_RUNTIME_RERUN_DRAW_H_

#include <ATen/core/Generator.h>
#include <ATen/core/stack.h>

#include "absl/functional/function_ref.h"
#include "runtime/op_traits.h"

namespace lowtide::core {

// No other thread may draw from the device's generators from the making of one until its op has
// run, nor during Repeat.
class Draw {
 public:
  Draw(const OpTraits& op, c10::ArrayRef<c10::IValue> arguments, c10::Device device);

  // Has `run`, which calls the op on `arguments`, get the same numbers. The generator that the
  // program knows stays as it is.
  void Repeat(torch::jit::Stack& arguments, absl::FunctionRef<void()> run) const;

 private:
  int generator_argument_;
  at::Generator before_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_RERUN_DRAW_H_
