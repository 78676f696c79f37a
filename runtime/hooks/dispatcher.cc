// PyTorch has no spare dispatch key below autograd. `Fake` looks like one in 2.11, but later
// releases use it, and take other paths through composite ops while it is on. So Lowtide shares
// `Negative`, which lies below autograd and autocast, and which otherwise only tensors with a lazy
// sign flip carry. A kernel for each operator takes the calls that reach the key because the thread
// has it on, and hands those with such a tensor to whatever was there before.

#include "runtime/hooks/dispatcher.h"

#include <ATen/ops/zeros.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/Exception.h>
#include <torch/version.h>

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace lowtide::core {
namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::Negative;
constexpr c10::DispatchKey kEveryThreadsKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kBelowKey(c10::DispatchKeySet::FULL_AFTER, kKey);

constexpr c10::DispatchKeySet kWrapperKeys({c10::DispatchKey::Python, c10::DispatchKey::Fake,
                                            c10::DispatchKey::Functionalize,
                                            c10::DispatchKey::FuncTorchDynamicLayerBackMode});

std::atomic<Interceptor*> current_interceptor = nullptr;
thread_local int unintercepted_scopes = 0;
thread_local bool enlisted = false;

bool KeyIsOn() { return c10::impl::tls_is_dispatch_key_included(kKey); }
void SetKey(bool on) { c10::impl::tls_set_dispatch_key_included(kKey, on); }

// A compiler is tracing: the call will touch no memory.
bool IsFake(c10::DispatchKeySet keys) {
  return keys.has(c10::DispatchKey::Fake) ||
         c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(OpTraits traits) : traits_(std::move(traits)) {
    // What PyTorch registers at this key for single operators only falls through.
    if (!traits_.handle.hasKernelForDispatchKey(kKey)) {
      resolve_signs_ = traits_.handle.getComputedKernelForDispatchKey(kKey);
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    // A custom op that was defined anew since the step began is not what the traits describe.
    if (traits_.role == OpTraits::Role::kForeign &&
        (op.schema().arguments().size() != traits_.access.size() ||
         op.schema().returns().size() != traits_.returns)) {
      return op.redispatchBoxed(keys & kBelowKey, stack);
    }
    const Call call{traits_, keys & kBelowKey, *stack, keys.has_any(kWrapperKeys)};
    if (resolve_signs_ && HasFlippedSign(call)) return resolve_signs_->callBoxed(op, keys, stack);
    if (!call.wrapped || !IsFake(keys)) return Announce(call);
    const Unintercepted unseen;
    call.Run();
  }

 private:
  static bool HasFlippedSign(const Call& call) {
    bool flipped = false;
    for (const c10::IValue& argument : call.arguments()) {
      ForEachTensor(argument, [&](const at::Tensor& tensor) { flipped |= tensor.is_neg(); });
    }
    return flipped;
  }

  OpTraits traits_;
  std::optional<c10::SafeKernelFunction> resolve_signs_;
};

// Every thread has this key on, and only factories have kernels for it, which go on to other ops.
void Draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kEveryThreadsKey);
  const auto draw = [&] { op.redispatchBoxed(keys & kBelow, stack); };
  Interceptor* interceptor = current_interceptor.load(std::memory_order_acquire);
  if (interceptor == nullptr) return draw();
  interceptor->OnDraw(keys.has_backend(c10::BackendComponent::CUDABit) ? c10::kCUDA : c10::kCPU,
                      draw);
}

void WatchDraws() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || !op->hasTag(at::Tag::nondeterministic_seeded) ||
        op->hasKernelForDispatchKey(kEveryThreadsKey) ||
        op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
      continue;
    }
    new c10::RegistrationHandleRAII(dispatcher.registerImpl(  // Never destroyed.
        name, kEveryThreadsKey, c10::KernelFunction::makeFromBoxedFunction<&Draw>(), std::nullopt,
        nullptr, "Lowtide"));
  }
}

// The dispatcher calls its listeners under its own lock, so kernels are registered later.
class Registrar final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& op) override { Note(op); }
  void onOperatorDeregistered(const c10::OperatorHandle& op) override { Note(op); }

  void CatchUp() {
    std::vector<c10::OperatorName> names;
    {
      const std::scoped_lock lock(mutex_);
      names.swap(changed_);
    }
    if (names.empty()) return;
    Silence silence;  // Replacing a fall-through warns.
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : names) {
      registrations_.erase(name);
      const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
      if (!op) continue;
      OpTraits traits(*op);
      c10::KernelFunction kernel = traits.role == OpTraits::Role::kView && !NeedsSignsResolved(*op)
                                       ? c10::KernelFunction::makeFallthrough()
                                       : c10::KernelFunction::makeFromBoxedFunctor(
                                             std::make_unique<Kernel>(std::move(traits)));
      registrations_.emplace(name, dispatcher.registerImpl(name, kKey, std::move(kernel),
                                                           std::nullopt, nullptr, "Lowtide"));
    }
  }

 private:
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  };

  // A view that its schema does not declare would lose the sign.
  static bool NeedsSignsResolved(const c10::OperatorHandle& op) {
    return !op.hasKernelForDispatchKey(kKey) && op.schema().returns()[0].alias_info() == nullptr;
  }

  void Note(const c10::OperatorHandle& op) {
    const std::scoped_lock lock(mutex_);
    changed_.push_back(op.operator_name());
  }

  std::mutex mutex_;
  std::vector<c10::OperatorName> changed_;
  std::unordered_map<c10::OperatorName, c10::RegistrationHandleRAII> registrations_;
};

absl::Status SelfCheck() {
  struct Counter final : Interceptor {
    void OnCall(const Call& call) override {
      ++calls;
      call.Run();
    }
    int calls = 0;
  } counter;
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  current_interceptor = &counter;
  SetKey(true);
  at::zeros({1}, at::TensorOptions(at::kCPU)).view({1, 1}).sin();
  current_interceptor = nullptr;
  if (counter.calls == 2) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "Lowtide cannot see the ops of torch " TORCH_VERSION
      ". Update Lowtide, or use a torch that docs/install.md lists.");
}

}  // namespace

absl::Status InstallInterception() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  static Registrar* const registrar = [] {
    auto listener = std::make_unique<Registrar>();
    Registrar* const registered = listener.get();
    new c10::RegistrationHandleRAII(  // Never destroyed.
        c10::Dispatcher::singleton().addRegistrationListener(std::move(listener)));
    WatchDraws();
    return registered;
  }();
  registrar->CatchUp();
  static const absl::Status checked = SelfCheck();
  return checked;
}

void Intercept(Interceptor* interceptor) {
  current_interceptor.store(interceptor, std::memory_order_release);
  if (!JoinInterception()) SetKey(enlisted && unintercepted_scopes == 0);
}

bool JoinInterception() {
  if (unintercepted_scopes > 0 || current_interceptor.load() == nullptr) return false;
  SetKey(true);
  return true;
}

void LeaveInterception() { SetKey(enlisted = false); }

void EnlistThread() { SetKey(enlisted = InstallInterception().ok()); }

bool Intercepting() { return KeyIsOn() && current_interceptor.load() != nullptr; }

bool AnyoneElseWatches() {
  constexpr c10::DispatchKeySet kAbove({c10::DispatchKey::Tracer, c10::DispatchKey::PreDispatch});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kWrapperKeys | kAbove);
}

void Announce(const Call& call) {
  Interceptor* interceptor = current_interceptor.load(std::memory_order_acquire);
  if (interceptor == nullptr && !enlisted) SetKey(false);
  if (!KeyIsOn()) return call.Run();
  const Unintercepted unseen;
  if (interceptor == nullptr) return call.Run();
  interceptor->OnCall(call);
}

Unintercepted::Unintercepted() : was_intercepted_(KeyIsOn()) {
  ++unintercepted_scopes;
  SetKey(false);
}

Unintercepted::~Unintercepted() {
  --unintercepted_scopes;
  if (was_intercepted_) SetKey(true);
}

}  // namespace lowtide::core
