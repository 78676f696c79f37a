#include "runtime/recipe.h"

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace lowtide::core {
namespace {

// A tensor that is not on the device, such as a wrapped number, is copied if it is this small.
constexpr int64_t kMaxConstantElements = 1024;

constexpr std::array<std::pair<at::Float32Backend, at::Float32Op>, 4> kPrecisions = {{
    {at::Float32Backend::CUDA, at::Float32Op::MATMUL},
    {at::Float32Backend::CUDA, at::Float32Op::CONV},
    {at::Float32Backend::MKLDNN, at::Float32Op::MATMUL},
    {at::Float32Backend::MKLDNN, at::Float32Op::CONV},
}};

bool IsConstant(const c10::IValue& value) {
  return value.isNone() || value.isScalar() || value.isDevice() || value.isString() ||
         value.isGenerator() || value.isCapsule();
}

}  // namespace

bool IsPlain(const at::TensorBase& tensor) {
  constexpr c10::DispatchKeySet kPlainKeys(
      {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCPU,
       c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA,
       c10::DispatchKey::ADInplaceOrView});
  return tensor.defined() && (tensor.key_set().raw_repr() & ~kPlainKeys.raw_repr()) == 0 &&
         tensor.has_storage() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

const at::TensorBase* TrainedLeaf(const at::TensorBase& tensor) {
  if (!tensor.requires_grad()) return nullptr;
  // Any view that is made with grad mode off passes for a leaf, so it is the base that tells.
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  if (!base.is_leaf()) return nullptr;
  if (base.requires_grad()) return &base;
  return tensor.is_leaf() ? &tensor : nullptr;
}

View::View(const at::TensorBase& tensor)
    : sizes(tensor.sizes()),
      strides(tensor.strides()),
      offset(tensor.storage_offset()),
      dtype(tensor.dtype()) {}

at::Tensor View::Over(c10::Storage storage) const {
  const c10::DispatchKeySet keys(storage.device_type() == c10::kCPU ? c10::DispatchKey::CPU
                                                                    : c10::DispatchKey::CUDA);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor View::Over(c10::Storage storage, const c10::VariableVersion& version_counter) const {
  at::Tensor tensor = Over(std::move(storage));
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->set_version_counter(version_counter);
  return tensor;
}

KernelSettings KernelSettings::Current() {
  const at::Context& context = at::globalContext();
  KernelSettings settings{.cudnn = context.userEnabledCuDNN(),
                          .cudnn_benchmark = context.benchmarkCuDNN(),
                          .cudnn_deterministic = context.deterministicCuDNN(),
                          .mkldnn = context.userEnabledMkldnn()};
  for (size_t i = 0; i < kPrecisions.size(); ++i) {
    settings.precisions[i] = context.float32Precision(kPrecisions[i].first, kPrecisions[i].second);
  }
  return settings;
}

void KernelSettings::Apply() const {
  const KernelSettings current = Current();
  if (current == *this) return;
  at::Context& context = at::globalContext();
  context.setUserEnabledCuDNN(cudnn);
  context.setBenchmarkCuDNN(cudnn_benchmark);
  context.setDeterministicCuDNN(cudnn_deterministic);
  context.setUserEnabledMkldnn(mkldnn);
  for (size_t i = 0; i < kPrecisions.size(); ++i) {
    if (precisions[i] == current.precisions[i]) continue;
    context.setFloat32Precision(kPrecisions[i].first, kPrecisions[i].second, precisions[i]);
  }
}

std::shared_ptr<Recipe> Recipe::Record(const OpTraits& op, c10::ArrayRef<c10::IValue> arguments,
                                       c10::Device device, Find find) {
  if (!op.rerunnable || (op.racy && !at::globalContext().deterministicAlgorithms())) return nullptr;
  auto recipe = std::make_shared<Recipe>(op, device);
  recipe->constants_.reserve(arguments.size());
  for (int index = 0; index < std::ssize(arguments); ++index) {
    if (!recipe->RecordArgument(index, arguments, find)) return nullptr;
  }
  recipe->grad_mode_ = c10::GradMode::is_enabled();
  if (op.growth == OpTraits::Growth::kMatmul || op.growth == OpTraits::Growth::kConvolution ||
      recipe->is_region()) {
    recipe->settings_ = KernelSettings::Current();
  }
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
  if (!value) {
    if (tensor.numel() > kMaxConstantElements) return std::nullopt;
    return tensor.tensor_data().clone();
  }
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

  const auto settings_now = settings_ ? std::optional(KernelSettings::Current()) : std::nullopt;
  const auto next_draw = draw_ ? std::optional(draw_->Next()) : std::nullopt;
  const absl::Cleanup restore = [&] {
    if (settings_now) settings_now->Apply();
    if (next_draw) next_draw->Rewind();
  };
  if (settings_) settings_->Apply();
  if (draw_) draw_->Rewind();
  if (shortcut && shortcut->run != nullptr) {
    stack = {shortcut->run(stack[0].toTensor())};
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
                " and got a tensor of another size or layout. Keep PyTorch's global settings the "
                "same from forward to backward, or use the swap strategy.");
    made.push_back(result->storage());
  }
  return made;
}

}  // namespace lowtide::core
