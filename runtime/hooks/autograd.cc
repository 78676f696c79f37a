#include "runtime/hooks/autograd.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

#include "runtime/hooks/private_member.h"

namespace lowtide::core {

LOWTIDE_PRIVATE_MEMBER(HooksOf, torch::autograd::SavedVariable, hooks_);
LOWTIDE_PRIVATE_MEMBER(DataOf, torch::autograd::SavedVariable, data_);
LOWTIDE_PRIVATE_MEMBER(IsOriginal, torch::autograd::SavedVariable, saved_original_);

namespace {

using torch::autograd::Engine;

std::atomic<Saver*> current_saver = nullptr;

template <typename AnyEngine>
auto NodeCreationHooks(AnyEngine& engine) {
  if constexpr (requires { engine.get_node_creation_hooks(); }) {
    return engine.get_node_creation_hooks();
  }
}

// Autograd asks the default engine who keeps each saved tensor. SavingEngine answers, and leaves
// all else to the engine that it stands in front of. Unlike hooks pushed from Python, it needs no
// GIL, yields to the user's own hooks, and does not upset torch.func.
//
// Engine's virtual functions differ between releases, so their parameters are deduced, and those
// that some releases lack are not marked `override`.
template <typename Execute>
class EngineFront;

template <typename Result, typename... Parameters>
class EngineFront<Result (Engine::*)(Parameters...)> : public Engine {
  using NodePointer = decltype(torch::autograd::get_current_node());

 public:
  explicit EngineFront(Engine& inner) : inner_(inner) {}

  Result execute(Parameters... parameters) override { return inner_.execute(parameters...); }

  c10::intrusive_ptr<at::ivalue::Future> execute_with_graph_task(
      const std::shared_ptr<torch::autograd::GraphTask>& task, NodePointer root,
      torch::autograd::InputBuffer&& inputs) override {
    return inner_.execute_with_graph_task(task, std::move(root), std::move(inputs));
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return inner_.make_anomaly_metadata();
  }

  auto get_node_creation_hooks() -> decltype(NodeCreationHooks(std::declval<Engine&>())) {
    return NodeCreationHooks(inner_);
  }

 protected:
  Engine& inner_;
};

class SavingEngine final : public EngineFront<decltype(&Engine::execute)> {
 public:
  using EngineFront::EngineFront;

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    auto hooks = inner_.get_default_saved_variable_hooks();
    Saver* saver = current_saver.load(std::memory_order_acquire);
    return hooks || saver == nullptr ? std::move(hooks) : saver->OnSave();
  }
};

// Again if need be: importing torch into a C++ program replaces the default engine.
void InstallEngine() {
  static SavingEngine* installed = nullptr;  // Never destroyed, like the engine behind it.
  Engine& engine = Engine::get_default_engine();
  if (&engine == installed) return;
  installed = new SavingEngine(engine);
  torch::autograd::set_default_engine_stub([]() -> Engine& { return *installed; });
}

// Nothing announces `tensor.data = other`, but it begins by calling this op, on any thread.
bool MaySetData(const at::Tensor& self, const at::Tensor& from) {
  if (Saver* saver = current_saver.load(std::memory_order_acquire)) saver->BeforeSetData(self);
  return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

void WatchSetData() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  // Before autograd's keys, and below them, where the op would otherwise be a composite.
  for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA,
                         c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("_has_compatible_shallow_copy_type", torch::dispatch(key, TORCH_FN(MaySetData)));
  }
}

// torch::autograd::generated::*, and the node that wraps one for an in-place op on a view.
bool IsBuiltIn(const torch::autograd::Node& node) {
  const char* type = typeid(node).name();
  return std::strstr(type, "8autograd9generated") != nullptr ||
         std::strstr(type, "8autograd10CopySlices") != nullptr;
}

}  // namespace

void InstallSaver(Saver& saver) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (current_saver.exchange(&saver) == nullptr) WatchSetData();
  InstallEngine();
}

void Unhook(torch::autograd::SavedVariable& saved, Unhooking when) {
  auto* hooks = dynamic_cast<RemovableHooks*>(HooksOf(saved).get());
  if (hooks == nullptr) return;
  const at::Tensor original = hooks->Original();
  if (!original.defined() && when == Unhooking::kIfOriginalLives) return;
  const at::Tensor unpacked = hooks->call_unpack_hook();
  DataOf(saved) = original.defined() ? original : unpacked;
  IsOriginal(saved) = original.defined();
  HooksOf(saved).reset();
}

GradientWatch::GradientWatch(const at::TensorBase& leaf,
                             std::function<void(const at::Tensor& leaf)> call) {
  using torch::autograd::variable_list;
  struct Hook final : torch::autograd::FunctionPostHook {
    variable_list operator()(const variable_list& outputs, const variable_list& /*in*/) override {
      call(leaf);
      return outputs;
    }
    at::Tensor leaf;  // Which the node has too.
    std::function<void(const at::Tensor&)> call;
    std::shared_ptr<std::function<void()>> remove = std::make_shared<std::function<void()>>();
  };
  const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf);
  if (!node) return;
  auto hook = std::make_unique<Hook>();
  hook->leaf = at::Tensor(leaf);
  hook->call = std::move(call);
  const auto remove = hook->remove;
  *remove = [owner = node.get(), key = node->add_post_hook(std::move(hook))] {
    owner->del_post_hook(key);
  };
  hook_ = remove;
}

GradientWatch::~GradientWatch() {
  if (const auto remove = hook_.lock()) (*remove)();
}

int CurrentBackwardPass() { return torch::autograd::get_current_graph_task_id(); }

std::optional<uint64_t> RunningNodeNumber() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return std::nullopt;
  return node->sequence_nr();
}

uint64_t LastNodeNumber() { return at::sequence_number::peek() - 1; }

bool InBuiltInNode() {
  const auto node = torch::autograd::get_current_node();
  return node && IsBuiltIn(*node);
}

bool IsNewestOutput(const at::TensorBase& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->grad_fn_ && meta->grad_fn_->sequence_nr() == LastNodeNumber();
}

bool IsCustomOutput(const at::TensorBase& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->grad_fn_ && !IsBuiltIn(*meta->grad_fn_);
}

}  // namespace lowtide::core
