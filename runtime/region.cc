#include "runtime/region.h"

#include <torch/library.h>

#include <array>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/graph.h"
#include "runtime/hooks/dispatcher.h"

namespace lowtide::core {
namespace {

// By RegionCall::Pass.
constexpr std::array kNames = {kRegionForward, kRegionBackward, kRegionInference};
constexpr const char* kSchema = "(Any body, Tensor[] inputs, Tensor(a!)[] written) -> Tensor[]";

struct Body final : torch::CustomClassHolder {
  explicit Body(decltype(RegionCall::body) body) : run(std::move(body)) {}
  decltype(RegionCall::body) run;
};

void RunBody(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  RegionCall::Tensors written = torch::jit::pop(*stack).toTensorVector();
  RegionCall::Tensors inputs = torch::jit::pop(*stack).toTensorVector();
  const auto body = c10::static_intrusive_pointer_cast<Body>(torch::jit::pop(*stack).toCapsule());
  stack->emplace_back(body->run(std::move(inputs), std::move(written), body.use_count() > 1));
}

std::vector<OpTraits> DefineOperators() {
  static auto& library =
      *new torch::Library(torch::Library::DEF, "lowtide", std::nullopt, __FILE__, __LINE__);
  std::vector<OpTraits> operators;
  for (const char* name : kNames) {
    for (const char* overload : {"own", "foreign"}) {
      const std::string full = absl::StrCat(name, ".", overload);
      library.def(absl::StrCat(full, kSchema).c_str());
      library.impl(full.c_str(),
                   torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                                   torch::CppFunction::makeFromBoxedFunction<&RunBody>()));
      operators.emplace_back(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
    }
  }
  return operators;
}

}  // namespace

void RunRegion(RegionCall region) {
  static const auto& operators = *new std::vector(DefineOperators());  // Recipes refer to them.
  torch::jit::Stack stack;
  torch::jit::push(stack,
                   c10::IValue::make_capsule(c10::make_intrusive<Body>(std::move(region.body))),
                   std::exchange(region.inputs, {}), std::exchange(region.written, {}));
  // Any backend's key leads to the one kernel.
  Announce({.op = operators[2 * static_cast<size_t>(region.pass) + (region.foreign ? 1 : 0)],
            .keys = c10::DispatchKeySet(c10::DispatchKey::CPU),
            .stack = stack});
}

}  // namespace lowtide::core
