#include "runtime/rerun/recipe.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "runtime/memory/backend.h"

namespace lowtide::core {
namespace {

bool IsConstant(const c10::IValue& value) {
  return value.isNone() || value.isScalar() || value.isDevice() || value.isString() ||
         value.isGenerator() || value.isCapsule();
}

bool RepeatsItsBits(const OpTraits& op, c10::ArrayRef<c10::IValue> arguments, c10::Device device) {
  constexpr int kTransposed = 6;
  constexpr size_t kBenchmark = 9;  // A traced convolution carries that setting along.
  const at::Context& context = at::globalContext();
  const bool deterministic =
      context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly();
  if (op.convolves && device.is_cuda()) {
    const bool told_to_search = arguments.size() > kBenchmark && arguments[kBenchmark].isBool() &&
                                arguments[kBenchmark].toBool();
    if (SearchesConvolutions() || told_to_search) return false;
    const c10::IValue& transposed = arguments[kTransposed];
    if (!transposed.isBool() || transposed.toBool()) {
      return deterministic || context.deterministicCuDNN();
    }
  }
  return op.repeats == OpTraits::Repeats::kAlways ||
         (op.repeats == OpTraits::Repeats::kIfDeterministic && deterministic);
}

bool HasFloats(c10::ArrayRef<c10::IValue> arguments) {
  bool floats = false;
  for (const c10::IValue& argument : arguments) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      floats |= tensor.is_floating_point() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
    });
  }
  return floats;
}

constexpr int64_t kAlignment = 256;

// On a CPU it is Lowtide's own memory, like the rest of the recipe, and is in no profile's peak.
c10::DataPtr AllocateSmall(c10::Device device, int64_t bytes) {
  if (!device.is_cpu()) return c10::GetAllocator(device.type())->allocate(bytes);
  void* const data = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  return {data, data, &std::free, device};
}

// With the same strides and alignment, by which kernels are chosen.
std::optional<c10::IValue> SmallCopy(const at::Tensor& tensor) {
  View view(tensor);
  const auto item_bytes = static_cast<int64_t>(tensor.itemsize());
  const auto span_bytes =
      static_cast<int64_t>(at::detail::computeStorageNbytes(view.sizes, view.strides, item_bytes));
  const auto lead_bytes =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment);
  if (span_bytes > Recipe::kMostCopiedBytes || lead_bytes % item_bytes != 0) return std::nullopt;
  const c10::DeviceGuard guard(tensor.device());
  const c10::Storage storage(c10::Storage::use_byte_size_t(), lead_bytes + span_bytes,
                             AllocateSmall(tensor.device(), lead_bytes + span_bytes));
  char* const to = static_cast<char*>(storage.mutable_data()) + lead_bytes;
  if (span_bytes > 0 && tensor.is_cpu()) {
    std::memcpy(to, tensor.const_data_ptr(), span_bytes);
  } else if (span_bytes > 0) {
    Backend::For(tensor.device()).Copy(to, tensor.const_data_ptr(), span_bytes);
  }
  view.offset = lead_bytes / item_bytes;
  return view.Over(storage).set_requires_grad(tensor.requires_grad());
}

}  // namespace

bool SearchesConvolutions() {
  static std::atomic<bool> has_searched = false;  // What it found is used even when it is off.
  if (at::globalContext().benchmarkCuDNN()) has_searched = true;
  return has_searched;
}

std::shared_ptr<Recipe> Recipe::Record(const OpTraits& op, c10::ArrayRef<c10::IValue> arguments,
                                       c10::Device device, Find find) {
  if (!RepeatsItsBits(op, arguments, device)) return nullptr;
  const Settings settings({.device = device.type(),
                           .libraries = !op.pointwise && !op.casts,
                           .default_dtype = !HasFloats(arguments)});
  auto recipe = std::make_shared<Recipe>(op, device, settings);
  recipe->constants_.reserve(arguments.size());
  for (int index = 0; index < std::ssize(arguments); ++index) {
    if (!recipe->RecordArgument(index, arguments, find)) return nullptr;
  }
  recipe->grad_mode_ = c10::GradMode::is_enabled();
  if (op.random) recipe->draw_.emplace(op, arguments, device);
  return recipe;
}

bool Recipe::RecordArgument(int index, c10::ArrayRef<c10::IValue> arguments, Find find) {
  const c10::IValue& argument = arguments[index];
  std::optional<c10::IValue> constant;
  if (argument.isTensor() && argument.toTensor().defined() &&
      op_.access[index] == OpTraits::Access::kStatistics && op_.Writes(index, arguments)) {
    operands_.push_back({.argument = index, .view = View(argument.toTensor())});
    constant.emplace();
  } else if (argument.isList() && op_.access[index] == OpTraits::Access::kStatistics) {
    constant = c10::List<at::Tensor>();
  } else if (argument.isTensor()) {
    constant = RecordTensor(argument.toTensor(), {.argument = index, .view = {}}, find);
  } else if (argument.isList() && !std::ranges::all_of(argument.toListRef(), IsConstant)) {
    c10::impl::GenericList list = argument.toList().copy();
    for (int element = 0; element < std::ssize(list); ++element) {
      const c10::IValue& item = argument.toListRef()[element];
      if (item.isNone()) continue;
      if (!item.isTensor()) return false;
      auto kept =
          RecordTensor(item.toTensor(), {.argument = index, .element = element, .view = {}}, find);
      if (!kept) return false;
      list.set(element, *std::move(kept));
    }
    constant = std::move(list);
  } else if (argument.isList() || IsConstant(argument)) {
    constant = argument;
  }
  if (!constant) return false;
  constants_.push_back(*std::move(constant));
  return true;
}

std::optional<c10::IValue> Recipe::RecordTensor(const at::Tensor& tensor, Operand operand,
                                                Find find) {
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  if (!IsPlain(tensor)) return std::nullopt;
  TrackedPtr value = find(tensor);
  if (!value) return SmallCopy(tensor);
  const auto known = std::ranges::find(inputs, value);
  operand.input = static_cast<int>(known - inputs.begin());
  if (known == inputs.end()) inputs.push_back(std::move(value));
  operand.requires_grad = tensor.requires_grad();
  operand.view = View(tensor);
  operands_.push_back(std::move(operand));
  return c10::IValue();
}

bool Recipe::Equals(const Recipe& other) const {
  const auto same = [](const c10::IValue& a, const c10::IValue& b) {
    return !a.isTensor() && a == b;
  };
  return op_.handle == other.op_.handle && inputs == other.inputs && operands_ == other.operands_ &&
         std::ranges::equal(constants_, other.constants_, same);
}

// Recipes chain as long as the model is deep, so they are taken apart in a loop, not by recursion.
Recipe::~Recipe() {
  thread_local std::vector<TrackedPtr>* orphans = nullptr;
  std::vector<TrackedPtr> own;
  const bool outermost = orphans == nullptr;
  if (outermost) orphans = &own;
  for (TrackedPtr& input : inputs) {
    if (input.use_count() == 1) orphans->push_back(std::move(input));
  }
  if (!outermost) return;
  while (!own.empty()) {
    const TrackedPtr last = std::move(own.back());
    own.pop_back();
  }
  orphans = nullptr;
}

torch::jit::Stack Recipe::Arguments(std::span<const c10::Storage> storages) const {
  torch::jit::Stack stack = constants_;
  for (c10::IValue& argument : stack) {
    if (argument.isList()) argument = argument.toList().copy();
  }
  for (const Operand& operand : operands_) {
    at::Tensor tensor =
        operand.input >= 0
            ? operand.view.Over(storages[operand.input])
            : at::zeros(operand.view.sizes, at::TensorOptions(device_).dtype(operand.view.dtype));
    // Some kernels leave out what only backward needs unless an input requires grad.
    if (operand.requires_grad) tensor.set_requires_grad(true);
    if (operand.element < 0) {
      stack[operand.argument] = std::move(tensor);
    } else {
      stack[operand.argument].toList().set(operand.element, std::move(tensor));
    }
  }
  return stack;
}

absl::InlinedVector<c10::Storage, 4> Recipe::Run(std::span<const c10::Storage> storages) const {
  // Below autograd and autocast, as the op first ran, and out of sight of any dispatch mode.
  const c10::impl::ForceDispatchKeyGuard below(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const c10::AutoGradMode grad_mode(grad_mode_);
  torch::jit::Stack stack = Arguments(storages);

  const Settings::InForce in_force(settings_);
  if (shortcut && shortcut->run != nullptr) {
    stack = {shortcut->run(stack[0].toTensor())};
  } else if (draw_) {
    draw_->Repeat(stack, [&] { op_.handle.callBoxed(stack); });
  } else {
    op_.handle.callBoxed(stack);
  }

  absl::InlinedVector<const at::Tensor*, 4> results;
  for (const c10::IValue& result : stack) {
    ForEachTensor(result, [&](const at::Tensor& tensor) { results.push_back(&tensor); });
  }
  absl::InlinedVector<c10::Storage, 4> made;
  for (const Output& output : outputs) {
    if (output.overwritten_input >= 0) {
      made.push_back(storages[output.overwritten_input]);
      continue;
    }
    const at::Tensor* result =
        output.result < std::ssize(results) ? results[output.result] : nullptr;
    TORCH_CHECK(result != nullptr && result->storage().nbytes() == output.bytes &&
                    result->strides() == c10::IntArrayRef(output.strides),
                "Lowtide reran ", op_.handle.schema().name(),
                " and got a tensor of another size or layout. This is a bug in Lowtide: report it, "
                "and meanwhile use a plan with the swap strategy.");
    made.push_back(result->storage());
  }
  return made;
}

}  // namespace lowtide::core
