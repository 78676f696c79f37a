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

}  // namespace

bool (*Follower::has_attributes)(const at::Tensor&) = [](const at::Tensor&) { return false; };

// What autograd has in place of a tensor. Hooks switch off autograd's check for in-place changes,
// so this makes it.
class Follower::SavedTensor final : public RemovableHooks {
 public:
  explicit SavedTensor(Follower& follower) : follower_(follower) {}
  ~SavedTensor() override {
    if (slot_) follower_.Discard(std::move(slot_));
  }

  void call_pack_hook(const at::Tensor& tensor) override {
    slot_ = follower_.Pack(tensor);
    if (slot_->version_counter.enabled()) version_ = slot_->version_counter.current_version();
  }

  at::Tensor call_unpack_hook() override {
    const c10::VariableVersion& counter = slot_->version_counter;
    TORCH_CHECK(!counter.enabled() || counter.current_version() == version_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor of shape ",
                slot_->kept.defined() ? slot_->kept.sizes() : c10::IntArrayRef(slot_->view.sizes),
                " is at version ", counter.current_version(), "; expected version ", version_,
                " instead. Hint: torch.autograd.set_detect_anomaly(True) finds the operation.");
    return follower_.Unpack(*slot_);
  }

  at::Tensor Original() override {
    if (!slot_->original) return {};
    auto alive = slot_->original->lock();
    return alive.defined() ? at::Tensor(std::move(alive)) : at::Tensor();
  }

 private:
  Follower& follower_;
  std::unique_ptr<Slot> slot_;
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
  // A thread that builds a graph may be the one that trains, whenever it was started.
  if (!Intercepting()) {
    if (guide_ != nullptr) JoinInterception();
    return nullptr;
  }
  // A custom function in C++ must get back the very tensors that it saves. They can still be paged.
  const uint64_t node = LastNodeNumber();
  if (!Leads() || pager_.frozen() || (node == ungraded_node && node != python_node)) return nullptr;
  const std::scoped_lock lock(lock_);
  if (step_ && step_->options.phases_only) return nullptr;
  return std::make_unique<SavedTensor>(*this);
}

std::unique_ptr<Follower::Slot> Follower::Pack(const at::Tensor& tensor) {
  auto slot = std::make_unique<Slot>();
  slot->version_counter = tensor.unsafeGetTensorImpl()->version_counter();
  if (!IsNewestOutput(tensor)) slot->original.emplace(tensor.getIntrusivePtr());
  const bool whole = slot->original && LastNodeNumber() == python_node && has_attributes(tensor);

  const Session session(*this);
  slot->position = slots_.insert(slots_.end(), slot.get());
  if (IsPlain(tensor) && HasBytesOn(tensor, device_)) {  // Not a compiler's fake one.
    slot->pass = pass_;
    ++slots_of_pass_;
  }
  const bool evictable = !whole && slot->pass == pass_ && TrainedLeaf(tensor) == nullptr;
  const bool skims = step_ && step_->skims && !step_->watched;
  slot->skimmed = evictable && skims && !lineage_.Lookup(tensor.storage());
  if (evictable && !slot->skimmed && ClaimValue(*slot, tensor)) return slot;
  // Any tensor but a leaf may be the output of the node that saves it, which would be a cycle.
  slot->kept = whole || tensor.is_leaf() ? tensor : tensor.tensor_data();
  return slot;
}

bool Follower::ClaimValue(Slot& slot, const at::Tensor& tensor) {
  const TrackedPtr value = Resolve(tensor, Meet(tensor, /*weight=*/false));
  if (!value->buffer || value->weight) return false;
  slot.view = View(tensor);
  lineage_.Save(slot.claim, value);
  observer().OnSaved(value);
  return true;
}

void Follower::StopSkimming() {
  if (step_) step_->skims = false;
  for (Slot* slot : slots_) {
    if (std::exchange(slot->skimmed, false) && ClaimValue(*slot, slot->kept)) slot->kept.reset();
  }
}

// Backward is to see the new data, as it would have through the tensor itself.
void Follower::BeforeSetData(const at::Tensor& tensor) {
  const Session session(*this);
  for (Slot* slot : slots_) {
    if (!slot->original || slot->original->_unsafe_get_target() != tensor.unsafeGetTensorImpl()) {
      continue;
    }
    slot->kept = tensor;
    slot->skimmed = false;
    Unsave(*slot);
  }
}

at::Tensor Follower::Unpack(Slot& slot) {
  const bool seen = Intercepting();
  const Session session(*this);
  const bool leads = seen && Leads();
  const ReachScope reach(leads ? Reach::kAll : Reach::kUnseen);
  if (leads && step_ && CurrentBackwardPass() >= 0) SetPhase(Phase::kBackward);
  const bool only_reads = InBuiltInNode();
  at::Tensor tensor = slot.kept;
  if (const TrackedPtr value = slot.claim.value) {
    if (leads && step_ && step_->options.policy && !(value->held && value->buffer->block)) {
      step_->options.policy->CatchUp();
    }
    const TrackedPtr current = slot.claim.value;
    const TrackedPtr source = only_reads ? lineage_.StandIn(current) : current;
    const bool reruns = source->armed;
    tensor = slot.view.Over(lineage_.Obtain(source), slot.version_counter);
    if (reruns || source->buffer->moved) Order(lineage_.compute(), CurrentStream(device_));
    observer().OnUnpacked(slot.claim.value);
  }
  // Raw kernels, and ops that go unseen, use a tensor where the program sees it.
  if ((only_reads && seen) || pager_.homes() == 0 || !IsPlain(tensor)) {
    return tensor;
  }
  const BufferPtr buffer = pager_.Find(tensor.storage());
  if (buffer && (buffer->fleeting || slot.claim.value)) pager_.Recall(*buffer);
  return tensor;
}

void Follower::Unsave(Slot& slot) {
  const TrackedPtr value = slot.claim.value;
  if (!value) return;
  lineage_.Unsave(slot.claim);
  observer().OnUnsaved(*value);
}

void Follower::Discard(std::unique_ptr<Slot> slot) {
  {
    const std::scoped_lock lock(discarded_mutex_);
    discarded_.push_back(std::move(slot));
    has_discarded_ = true;
  }
  // A destructor should not wait. Whoever has the lock drains the list.
  if (const std::unique_lock lock(lock_, std::try_to_lock); lock) const Session session(*this);
}

void Follower::DrainDiscarded() {
  while (has_discarded_) {
    std::unique_ptr<Slot> slot;
    {
      const std::scoped_lock lock(discarded_mutex_);
      slot = std::move(discarded_.back());
      discarded_.pop_back();
      has_discarded_ = !discarded_.empty();
    }
    slots_.erase(slot->position);
    Unsave(*slot);
    if (slot->pinned) lineage_.Unpin(*slot->pinned);
    const bool last = slot->pass == pass_ && --slots_of_pass_ == 0;
    slot = nullptr;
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
