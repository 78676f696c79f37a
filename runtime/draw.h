// A random op's draw from its generator, which can be made again.

#ifndef LOWTIDE_RUNTIME_DRAW_H_
#define LOWTIDE_RUNTIME_DRAW_H_

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <mutex>
#include <utility>

#include "runtime/op_traits.h"

namespace lowtide::core {

class Draw {
 public:
  // Before the op runs.
  Draw(const OpTraits& op, c10::ArrayRef<c10::IValue> arguments, c10::Device device)
      : Draw(op.generator_argument >= 0 && arguments[op.generator_argument].isGenerator()
                 ? arguments[op.generator_argument].toGenerator()
                 : at::globalContext().defaultGenerator(device)) {}

  explicit Draw(at::Generator generator) : generator_(std::move(generator)) {
    const std::scoped_lock lock(generator_.mutex());
    before_ = generator_.clone();
  }

  // The draw that the same generator would make now.
  Draw Next() const { return Draw(generator_); }

  // Puts the generator back to where it was before this draw.
  void Rewind() const {
    at::Generator generator = generator_;
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(before_.get_state());
  }

 private:
  at::Generator generator_;
  at::Generator before_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_DRAW_H_
