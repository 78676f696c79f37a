// Follower: the tensors that autograd saves.

#include <ATen/SequenceNumber.h>

#include <utility>

#include "runtime/follower.h"
#include "runtime/follower_state.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

// A graph of fewer ops that is given up was no forward pass, but a metric or the like.
constexpr int64_t kLeastPassOps = 32;

// Of the saves that a plan has no use for, these few still tell whether their graph lives.
constexpr int64_t kSavesPerHook = 32;

}  // namespace

bool (*Follower::has_attributes)(const at::Tensor&) = [](const at::Tensor&) { return false; };

// What autograd has in place of a tensor. Hooks switch off autograd's check for in-place changes,
// so this makes it.
class Follower::SavedTensor final : public RemovableHooks {
 public:
  explicit SavedTensor(Follower& follower) : follower_(follower) {}
  ~SavedTensor() override {
    if (save_) follower_.Discard(std::move(save_));
  }

  void call_pack_hook(const at::Tensor& tensor) override {
    save_ = follower_.Pack(tensor);
    if (save_->version_counter.enabled()) version_ = save_->version_counter.current_version();
  }

  at::Tensor call_unpack_hook() override {
    const c10::VariableVersion& counter = save_->version_counter;
    TORCH_CHECK(!counter.enabled() || counter.current_version() == version_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor of shape ",
                save_->kept.defined() ? save_->kept.sizes() : c10::IntArrayRef(save_->view.sizes),
                " is at version ", counter.current_version(), "; expected version ", version_,
                " instead. Hint: torch.autograd.set_detect_anomaly(True) finds the operation.");
    return follower_.Unpack(*save_);
  }

  at::Tensor Original() override {
    if (!save_->original) return {};
    auto alive = save_->original->lock();
    return alive.defined() ? at::Tensor(std::move(alive)) : at::Tensor();
  }

 private:
  Follower& follower_;
  std::unique_ptr<Save> save_;
  uint32_t version_ = 0;
};

class Follower::Saves final : public Saver {
 public:
  std::unique_ptr<RemovableHooks> OnSave() override {
    Follower* follower = Engaged();
    if (follower == nullptr) return nullptr;
    last_ = follower;
    return follower->OnSave();
  }

  void BeforeSetData(const at::Tensor& tensor) override {
    if (Follower* follower = last_) follower->BeforeSetData(tensor);
  }

 private:
  std::atomic<Follower*> last_ = nullptr;
};

void Follower::WatchSaves() {
  static auto& saves = *new Saves;
  InstallSaver(saves);
}

void Follower::BeginPythonFunction() { python_node = at::sequence_number::peek(); }

std::unique_ptr<RemovableHooks> Follower::OnSave() {
  if (!Intercepting()) {
    if (guide_ != nullptr) Intercept(this);  // This is a forked child that trains.
    return nullptr;
  }
  // A custom function in C++ must get back the very tensors that it saves. They can still be paged.
  const uint64_t node = LastNodeNumber();
  if (!Leads() || pager_.frozen() || (node == ungraded_node && node != python_node)) return nullptr;
  const std::scoped_lock lock(lock_);
  if (step_ && (step_->options.phases_only || SparesHooks())) return nullptr;
  return std::make_unique<SavedTensor>(*this);
}

// What autograd keeps itself cannot be evicted. So this holds only while the pass goes just as it
// was rehearsed, and for no limit under which that has once misled.
bool Follower::SparesHooks() {
  Step& step = *step_;
  if (!step.skimming() || missed_hooks_ || saves_of_pass_ == 0) return false;
  return step.options.policy->cursor().IgnoresSave() && ++step.idle_saves % kSavesPerHook != 0;
}

std::unique_ptr<Follower::Save> Follower::Pack(const at::Tensor& tensor) {
  auto save = std::make_unique<Save>();
  save->version_counter = tensor.unsafeGetTensorImpl()->version_counter();
  if (!IsNewestOutput(tensor)) save->original.emplace(tensor.getIntrusivePtr());
  const bool whole = save->original && LastNodeNumber() == python_node && has_attributes(tensor);

  const Session session(*this);
  save->position = saves_.insert(saves_.end(), save.get());
  if (IsPlain(tensor) && HasBytesOn(tensor, device_)) {  // Not a compiler's fake one.
    save->pass = pass_;
    ++saves_of_pass_;
  }
  const bool evictable = !whole && save->pass == pass_ && TrainedLeaf(tensor) == nullptr;
  const bool skims = step_ && step_->skimming();
  save->skimmed = evictable && skims && !lineage_.Lookup(tensor.storage());
  has_skimmed_saves_ |= save->skimmed;
  if (evictable && !save->skimmed && ClaimValue(*save, tensor)) {
    Policy* const policy = step_ && !skims ? step_->options.policy.get() : nullptr;
    if (policy != nullptr) policy->cursor().NoteSave(save->claim.value->origin);
    return save;
  }
  // Any tensor but a leaf may be the output of the node that saves it, which would be a cycle.
  save->kept = whole || tensor.is_leaf() ? tensor : tensor.tensor_data();
  return save;
}

bool Follower::ClaimValue(Save& save, const at::Tensor& tensor) {
  const TrackedPtr value = Resolve(tensor, Meet(tensor, /*weight=*/false));
  if (!value->buffer || value->weight) return false;
  save.view = View(tensor);
  lineage_.Save(save.claim, value);
  observer().OnSaved(value);
  return true;
}

void Follower::StopSkimming() {
  if (step_) step_->skims = false;
  missed_hooks_ |= step_ && step_->idle_saves > 0 && saves_of_pass_ > 0;
  if (!std::exchange(has_skimmed_saves_, false)) return;
  for (Save* save : saves_) {
    if (std::exchange(save->skimmed, false) && ClaimValue(*save, save->kept)) save->kept.reset();
  }
}

// Backward is to see the new data, as it would have through the tensor itself.
void Follower::BeforeSetData(const at::Tensor& tensor) {
  const Session session(*this);
  for (Save* save : saves_) {
    if (!save->original || save->original->_unsafe_get_target() != tensor.unsafeGetTensorImpl()) {
      continue;
    }
    save->kept = tensor;
    save->skimmed = false;
    Unsave(*save);
  }
}

at::Tensor Follower::Unpack(Save& save) {
  const bool seen = Intercepting();
  const Session session(*this);
  const bool leads = seen && Leads();
  const ReachScope reach(leads ? Reach::kAll : Reach::kUnseen);
  if (leads && step_ && CurrentBackwardPass() >= 0) SetPhase(Phase::kBackward);
  const bool only_reads = InBuiltInNode();
  at::Tensor tensor = save.kept;
  if (const TrackedPtr value = save.claim.value) {
    if (leads && step_ && step_->options.policy && !(value->held && value->buffer->block)) {
      step_->options.policy->CatchUp();
    }
    const TrackedPtr current = save.claim.value;
    const TrackedPtr source = only_reads ? lineage_.StandIn(current) : current;
    const bool reruns = source->armed;
    tensor = save.view.Over(lineage_.Obtain(source), save.version_counter);
    if (reruns || source->buffer->moved) Order(lineage_.compute(), CurrentStream(device_));
    observer().OnUnpacked(save.claim.value);
  }
  // Raw kernels, and ops that go unseen, use a tensor where the program sees it.
  if ((only_reads && seen) || pager_.homes() == 0 || !IsPlain(tensor)) {
    return tensor;
  }
  const BufferPtr buffer = pager_.Find(tensor.storage());
  if (buffer && (buffer->fleeting || save.claim.value)) pager_.Recall(*buffer);
  return tensor;
}

void Follower::Unsave(Save& save) {
  const TrackedPtr value = save.claim.value;
  if (!value) return;
  lineage_.Unsave(save.claim);
  observer().OnUnsaved(*value);
}

void Follower::Discard(std::unique_ptr<Save> save) {
  {
    const std::scoped_lock lock(discarded_mutex_);
    discarded_.push_back(std::move(save));
    has_discarded_ = true;
  }
  // A destructor should not wait. Whoever has the lock drains the list.
  if (const std::unique_lock lock(lock_, std::try_to_lock); lock) const Session session(*this);
}

void Follower::DrainDiscarded() {
  while (has_discarded_) {
    std::unique_ptr<Save> save;
    {
      const std::scoped_lock lock(discarded_mutex_);
      save = std::move(discarded_.back());
      discarded_.pop_back();
      has_discarded_ = !discarded_.empty();
    }
    saves_.erase(save->position);
    Unsave(*save);
    if (save->pinned) lineage_.Unpin(*save->pinned);
    const bool last = save->pass == pass_ && --saves_of_pass_ == 0;
    save = nullptr;
    if (!last || !step_) continue;
    step_->stats.graph_lives = false;
    if (step_->pass_ops < kLeastPassOps) continue;
    // The pass has had its backward, or will have none.
    pass_over_ = pass_over_ || IsForward(step_->phase);
    step_->pass_ops = 0;
    UnpinAll();
    if (Policy* policy = step_->options.policy.get()) policy->ReleaseHolds();
    // The device still has work now. At the step's end it may be waiting for the host.
    lineage_.ForgetRecipes();
  }
}

}  // namespace lowtide::core
