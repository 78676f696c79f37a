#include "runtime/rerun/draw.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <mutex>

#include "absl/cleanup/cleanup.h"

namespace lowtide::core {
namespace {

// Unlike `set_state`, it allocates nothing, and does not make cuDNN's RNN reseed its dropout.
void ExchangeStates(at::Generator shared, at::Generator& own) {
  const std::scoped_lock lock(shared.mutex());
  if (!shared.device().is_cpu()) {
    const at::Generator state = shared.graphsafe_get_state();
    shared.graphsafe_set_state(own);
    own = state;
    return;
  }
  const at::Generator state = shared.clone();
  auto& to = *shared.get<at::CPUGeneratorImpl>();
  auto& from = *own.get<at::CPUGeneratorImpl>();
  to.set_engine(from.engine());
  to.set_next_float_normal_sample(from.next_float_normal_sample());
  to.set_next_double_normal_sample(from.next_double_normal_sample());
  own = state;
}

}  // namespace

Draw::Draw(const OpTraits& op, c10::ArrayRef<c10::IValue> arguments, c10::Device device)
    : generator_argument_(op.generator_argument) {
  at::Generator generator = generator_argument_ >= 0 && arguments[generator_argument_].isGenerator()
                                ? arguments[generator_argument_].toGenerator()
                                : at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  before_ = generator.clone();
}

void Draw::Repeat(torch::jit::Stack& arguments, absl::FunctionRef<void()> run) const {
  at::Generator own = before_.clone();
  if (generator_argument_ >= 0) {
    arguments[generator_argument_] = own;
    return run();
  }
  // Dropout's and attention's kernels, and compiled ones, know only the default generator.
  const at::Generator& shared = at::globalContext().defaultGenerator(own.device());
  ExchangeStates(shared, own);
  const absl::Cleanup give_back = [&] { ExchangeStates(shared, own); };
  run();
}

}  // namespace lowtide::core
