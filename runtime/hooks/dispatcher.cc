// Each operator that touches data gets a Kernel. A thread cannot switch their key off, so the ops
// inside a kernel come here too, and are passed on. An operator that is called while nobody listens
// goes to sleep: the dispatcher skips its Kernel, at no cost, until someone does.

#include "runtime/hooks/dispatcher.h"

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <torch/version.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/hooks/kernel.h"
#include "runtime/hooks/private_member.h"

namespace lowtide::core {

LOWTIDE_PRIVATE_MEMBER(DefinitionOf, c10::OperatorHandle, operatorDef_);
LOWTIDE_PRIVATE_MEMBER(ExtractorOf, c10::impl::OperatorEntry, dispatchKeyExtractor_);

constinit thread_local bool Unintercepted::active_ = false;

namespace {

std::atomic<Interceptor*> current_interceptor = nullptr;

c10::impl::OperatorEntry& EntryOf(c10::OperatorHandle op) { return DefinitionOf(op)->op; }

// To register a kernel, or take it back, is not safe while other threads call the operator. This
// only flips a bit of the mask by which they find one.
class Sleepers {
 public:
  static Sleepers& Get() {
    static auto& sleepers = *new Sleepers;
    return sleepers;
  }

  void Add(const c10::OperatorHandle& op) {
    const std::scoped_lock lock(mutex_);
    if (current_interceptor != nullptr) return;
    Skip(op, true);
    ops_.insert_or_assign(op.operator_name(), op);
  }

  void Forget(const c10::OperatorName& name) {
    const std::scoped_lock lock(mutex_);
    ops_.erase(name);
  }

  void WakeAll() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [name, op] : std::exchange(ops_, {})) Skip(op, false);
  }

 private:
  Sleepers() {
    const auto unlock = [] { Get().mutex_.unlock(); };
    pthread_atfork([] { Get().mutex_.lock(); }, unlock, unlock);
  }

  static void Skip(const c10::OperatorHandle& op, bool skipped) {
    ExtractorOf(EntryOf(op)).setOperatorHasFallthroughForKey(kInterceptionKey, skipped);
  }

  std::mutex mutex_;
  std::unordered_map<c10::OperatorName, c10::OperatorHandle> ops_;
};

// A fork takes locks in the reverse order of their handlers. This one is taken under the runtime's,
// so its handler must be there first.
[[maybe_unused]] const Sleepers& early_sleepers = Sleepers::Get();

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
    Silence silence;  // Standing in front of another kernel warns.
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    for (const c10::OperatorName& name : names) {
      Sleepers::Get().Forget(name);
      registrations_.erase(name);
      if (const auto op = c10::Dispatcher::singleton().findSchema(name)) Register(*op);
    }
  }

 private:
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  };

  void Register(const c10::OperatorHandle& op) {
    OpTraits traits(op);
    if (traits.role == OpTraits::Role::kView || traits.role == OpTraits::Role::kMetadata) return;
    const c10::KernelFunction& earlier = EntryOf(op).lookup(c10::DispatchKeySet(kInterceptionKey));
    if (!earlier.isFallthrough()) traits.selects_backend = earlier;
    auto kernel =
        c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(traits)));
    const c10::OperatorName& name = op.operator_name();
    AddUnboxedEntry(name, kernel);
    registrations_.emplace(
        name, c10::Dispatcher::singleton().registerImpl(name, kInterceptionKey, std::move(kernel),
                                                        std::nullopt, nullptr, "Lowtide"));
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
      if (std::this_thread::get_id() == thread) ++calls;
      call.Run();
    }
    std::thread::id thread = std::this_thread::get_id();
    int calls = 0;
  };
  static auto& counter = *new Counter;  // Other threads' calls may come to it too.
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  for (Interceptor* interceptor : std::array<Interceptor*, 3>{nullptr, &counter, nullptr}) {
    Intercept(interceptor);
    at::zeros({1}, at::TensorOptions(at::kCPU)).view({1, 1}).sin();
  }
  if (counter.calls == 2) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "Lowtide cannot see the ops of torch " TORCH_VERSION
      ". Update Lowtide, or use a torch that docs/install.md lists.");
}

// A kernel's helper threads are inside that kernel.
bool InsideKernel() { return Unintercepted::active() || at::in_parallel_region(); }

void Deliver(const Call& call, Interceptor* listener) {
  if (listener == nullptr) return call.Run();
  const Unintercepted unseen;
  listener->OnCall(call);
}

}  // namespace

void Call::Run() const {
  if (op.selects_backend) return op.selects_backend->callBoxed(op.handle, keys, &stack);
  const auto run = [&] { op.handle.redispatchBoxed(keys, &stack); };
  Interceptor* const interceptor = op.draws ? current_interceptor.load() : nullptr;
  if (interceptor == nullptr || at::in_parallel_region()) return run();
  interceptor->OnDraw(keys.has_backend(c10::BackendComponent::CUDABit) ? c10::kCUDA : c10::kCPU,
                      run);
}

Interceptor* Kernel::Listener() const {
  Interceptor* const interceptor = current_interceptor.load(std::memory_order_acquire);
  if (interceptor == nullptr && !traits_.selects_backend) Sleepers::Get().Add(traits_.handle);
  return interceptor == nullptr || InsideKernel() ? nullptr : interceptor;
}

void Kernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const Call call{traits_, keys & kBelowInterception, *stack};
  // A custom op that was defined anew since the step began is not what the traits describe.
  const bool stale = traits_.role == OpTraits::Role::kForeign &&
                     (op.schema().arguments().size() != traits_.access.size() ||
                      op.schema().returns().size() != traits_.returns);
  if (stale) return op.redispatchBoxed(call.keys, stack);
  Deliver(call, Listener());
}

absl::Status InstallInterception() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  static Registrar* const registrar = [] {
    auto listener = std::make_unique<Registrar>();
    Registrar* const registered = listener.get();
    new c10::RegistrationHandleRAII(  // Never destroyed.
        c10::Dispatcher::singleton().addRegistrationListener(std::move(listener)));
    return registered;
  }();
  registrar->CatchUp();
  static const absl::Status checked = SelfCheck();
  return checked;
}

void Intercept(Interceptor* interceptor) {
  current_interceptor = interceptor;
  if (interceptor != nullptr) Sleepers::Get().WakeAll();
}

bool Intercepting() { return current_interceptor.load() != nullptr && !InsideKernel(); }

bool AnyoneElseWatches() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWatchers({Key::Python, Key::Fake, Key::Functionalize,
                                           Key::FuncTorchDynamicLayerBackMode, Key::Tracer,
                                           Key::PreDispatch});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kWatchers);
}

// PyTorch switches off all keys above Python's for a handler, and this one for nothing else.
bool InsideHandler() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ZeroTensor);
}

void Announce(const Call& call) {
  Deliver(call, InsideKernel() ? nullptr : current_interceptor.load());
}

}  // namespace lowtide::core
