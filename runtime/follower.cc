// Follower: steps, the budget's guard, and saved tensors. Ops are in follower_ops.cc.

#include "runtime/follower.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/names.h"
#include "graph/status.h"
#include "runtime/follower_state.h"
#include "runtime/on_demand.h"

namespace lowtide::core {
namespace {

std::atomic<Follower*> open_follower = nullptr;

}  // namespace

void (*Lock::without_interpreter)(absl::FunctionRef<void()>) = [](auto wait) { wait(); };

// What autograd has in place of a tensor. Hooks switch off autograd's check for in-place changes,
// so this makes it.
class Follower::SavedTensor final : public torch::autograd::SavedVariableHooks {
 public:
  explicit SavedTensor(Follower& follower) : follower_(follower) {}
  ~SavedTensor() override {
    if (slot_) follower_.Discard(std::move(slot_));
  }

  void call_pack_hook(const at::Tensor& tensor) override {
    version_counter_ = tensor.unsafeGetTensorImpl()->version_counter();
    if (version_counter_.enabled()) version_ = version_counter_.current_version();
    slot_ = follower_.Pack(tensor);
    if (slot_) {
      view_ = View(tensor);
    } else {
      // A leaf is kept itself, so that backward sees a later `weight.data = ...` as it would have.
      // Any other tensor may be the output of the node that saves it, which would be a cycle.
      kept_ = tensor.is_leaf() ? tensor : tensor.tensor_data();
    }
  }

  at::Tensor call_unpack_hook() override {
    TORCH_CHECK(!version_counter_.enabled() || version_counter_.current_version() == version_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor of shape ",
                slot_ ? c10::IntArrayRef(view_.sizes) : kept_.sizes(), " is at version ",
                version_counter_.current_version(), "; expected version ", version_,
                " instead. Hint: torch.autograd.set_detect_anomaly(True) finds the operation.");
    return slot_ ? view_.Over(follower_.Unpack(*slot_), version_counter_) : kept_;
  }

 private:
  Follower& follower_;
  std::unique_ptr<Slot> slot_;
  View view_;
  at::Tensor kept_;
  c10::VariableVersion version_counter_;
  uint32_t version_ = 0;
};

Follower& Follower::For(c10::Device device) {
  static std::mutex mutex;
  static auto& followers = *new std::unordered_map<c10::Device, Follower*>;
  const std::scoped_lock lock(mutex);
  Follower*& follower = followers[device];
  if (follower == nullptr) follower = new Follower(device);
  return *follower;
}

Follower* Follower::Open() { return open_follower.load(); }

Follower::Follower(c10::Device device)
    : device_(device),
      backend_(Backend::For(device)),
      ledger_(device, *this),
      headroom_(backend_) {}

Follower::~Follower() = default;

Observer& Follower::observer() {
  static Observer nobody;
  return step_ && step_->options.observer != nullptr ? *step_->options.observer : nobody;
}

absl::Status Follower::BeginStep(const StepOptions& options) {
  LOWTIDE_RETURN_IF_ERROR(InstallInterception());
  if (Follower* other = nullptr; !open_follower.compare_exchange_strong(other, this)) {
    return absl::FailedPreconditionError(
        absl::StrCat("Lowtide is already following a step on ", other->device_.str(),
                     ", and follows one at a time. End that step, or remove its limit, first."));
  }
  {
    const Session session(*this);
    ledger_.EndStep();
    ledger_.set_compute(CurrentStream(device_));
    backend_.TakeHighWater();
    step_ = std::make_unique<Step>();
    step_->options = options;
    headroom_.BeginStep(options.plan != nullptr);
    step_->swapped_before = ledger_.swapped_bytes();
    step_->recomputed_before = ledger_.recomputed_bytes();
    if (options.plan != nullptr) step_->plan.emplace(*options.plan, ledger_, options.tier);
    step_->watched = options.observer != nullptr && options.observer->watches_ops();
    step_->skims = !step_->watched && MaySkim(options);
    ledger_.set_shares_repeats(!step_->watched);
    step_->phase_range = backend_.BeginRange(Name(Phase::kForward).c_str());
    observer().OnPhase(Phase::kForward);
  }
  Intercept(*this);
  return absl::OkStatus();
}

StepStats Follower::EndStep() {
  StepStats result;
  bool needed = false;
  {
    const Session session(*this);
    observer().OnStepEnd();
    StopSkimming();
    TakeHighWater();
    result = *stats();
    if (PlanCursor* plan = step_->options.plan) {
      plan->set_rehearsed(result.saw_backward && result.unmatched_ops == 0 &&
                          result.unplanned_evictions == 0);
    }
    backend_.EndRange(step_->phase_range);
    UnpinAll();
    step_ = nullptr;
    ledger_.EndStep();
    needed = ledger_.has_armed_values();
  }
  open_follower = nullptr;
  // Otherwise writes to what their recipes read must still be seen, until the last is gone.
  if (!needed) StopIntercepting();
  return result;
}

std::optional<StepStats> Follower::stats() {
  const Session session(*this);
  if (!step_) return std::nullopt;
  StepStats stats = step_->stats;
  stats.swapped_bytes = ledger_.swapped_bytes() - step_->swapped_before;
  stats.recomputed_bytes = ledger_.recomputed_bytes() - step_->recomputed_before;
  stats.saved_tensors = saved_tensors_;
  return stats;
}

void Follower::Declare(const at::TensorBase& tensor, bool weight) {
  const Session session(*this);
  if (step_ && ledger_.Tracks(tensor)) Resolve(tensor)->weight = weight;
}

void Follower::MarkPhase(Phase phase) {
  const Session session(*this);
  // A checkpointed module, or an optimizer in a gradient hook, runs inside backward.
  if (step_ && CurrentBackwardPass() < 0) SetPhase(phase);
}

void Follower::SetPhase(Phase phase) {
  if (std::exchange(step_->phase, phase) == phase) return;
  if (phase == Phase::kBackward && step_->options.audits) ledger_.AuditAll();
  step_->stats.saw_backward |= phase == Phase::kBackward;
  backend_.EndRange(step_->phase_range);
  step_->phase_range = backend_.BeginRange(Name(phase).c_str());
  observer().OnPhase(phase);
}

void Follower::Tighten(int64_t budget_bytes) {
  const Session session(*this);
  if (step_) step_->options.budget_bytes = std::min(step_->options.budget_bytes, budget_bytes);
}

bool Follower::SetOwning(bool owning) {
  bool was_owning = false;
  {
    const Session session(*this);
    if (!step_) return false;
    was_owning = std::exchange(step_->owning, owning);
  }
  // A scope that restores the thread's dispatch keys may have ended since the step began.
  if (owning) Intercept(*this);
  return was_owning;
}

void Follower::Barrier() {
  const Session session(*this);
  ledger_.Barrier();
}

void Follower::Audit(Tracked& value) {
  if (value.seal && step_ && step_->options.audits) step_->options.auditor->Check(value);
}

void Follower::OnSpoiled(const TrackedPtr& value, bool was_read) {
  if (step_ && step_->plan) step_->plan->Rebind(value);
  observer().OnSpoiled(value, was_read);
}

int64_t Follower::TakeHighWater() {
  const int64_t bytes = backend_.TakeHighWater();
  if (step_) step_->stats.peak_bytes = std::max(step_->stats.peak_bytes, bytes);
  return bytes;
}

void Follower::MakeRoom(int64_t bytes) { MakeRoom(Need{bytes, bytes}); }

int64_t Follower::LimitBytes() const {
  // Once the step has been over its budget, staying lower than that would only cost time.
  const int64_t limit = std::max(step_->options.budget_bytes, step_->stats.peak_bytes);
  const int64_t ran_out_at = step_->stats.out_of_memory_bytes;
  return ran_out_at > 0 ? std::min(limit, ran_out_at) : limit;
}

// A step that is evicting all it can has no limit to go by.
int64_t Follower::RoomBytes(Need need) {
  if (step_->options.budget_bytes == 0) return need.possible_bytes;
  return std::max<int64_t>(LimitBytes() - backend_.AllocatedBytes(), 0);
}

void Follower::MakeRoom(Need need) {
  if (!step_ || need.possible_bytes == 0) return;
  need = headroom_.Pad(need);
  const int64_t limit = LimitBytes();
  const auto excess = [&](int64_t bytes) { return backend_.AllocatedBytes() + bytes - limit; };
  const int64_t possible = excess(need.possible_bytes);
  if (possible <= 0) return;
  Evict(possible, /*urgent=*/false);
  // If the budget is far out of reach, giving up checkpoints only moves the peak into backward.
  const bool within_reach = limit - limit / 8 <= step_->options.budget_bytes;
  const int64_t likely = excess(need.likely_bytes);
  if (likely > 0 && within_reach) Evict(likely, /*urgent=*/true);
}

int Follower::Evict(int64_t bytes, bool urgent) {
  const ScopedRange range(backend_, "lowtide evict on demand");
  StopSkimming();
  const int evictions = EvictOnDemand(ledger_, {.bytes = bytes,
                                                .urgent = urgent,
                                                .prefer = step_->options.prefer,
                                                .may_recompute = step_->options.may_recompute,
                                                .tier = step_->options.tier});
  step_->stats.unplanned_evictions += evictions;
  return evictions;
}

// The count can be inside the budget while the allocator's free blocks are all too small.
bool Follower::RecoverFromOutOfMemory(int attempt) {
  constexpr int kAttempts = 4;
  const Session session(*this);
  if (!step_ || attempt >= kAttempts) return false;
  const int64_t allocated = backend_.AllocatedBytes();
  if (step_->stats.out_of_memory_bytes == 0) step_->stats.out_of_memory_bytes = allocated;
  const int64_t share = allocated >> (kAttempts - 1 - attempt);  // An eighth at first; at last all.
  return Evict(share, /*urgent=*/false) > 0 || Evict(share, /*urgent=*/true) > 0;
}

void Follower::WithRetry(absl::FunctionRef<void()> allocate) {
  for (int attempt = 0;; ++attempt) {
    try {
      return allocate();
    } catch (const c10::OutOfMemoryError&) {
      if (!RecoverFromOutOfMemory(attempt)) throw;
    }
  }
}

std::unique_ptr<torch::autograd::SavedVariableHooks> Follower::OnSave() {
  const std::scoped_lock lock(mutex_);
  if (!step_ || !step_->owning || step_->options.phases_only) return nullptr;
  return std::make_unique<SavedTensor>(*this);
}

std::unique_ptr<Slot> Follower::Pack(const at::Tensor& tensor) {
  const Session session(*this);
  if (!ledger_.Tracks(tensor) || TrainedLeaf(tensor) != nullptr) return nullptr;
  auto slot = std::make_unique<Slot>();
  if (step_ && step_->skims && !ledger_.Lookup(tensor)) {
    Defer(*slot, tensor);
  } else if (!Save(*slot, tensor)) {
    return nullptr;
  }
  ++saved_tensors_;
  return slot;
}

bool Follower::Save(Slot& slot, const at::Tensor& tensor) {
  TrackedPtr value = Resolve(tensor);
  if (value->weight) return false;
  if (value->uninitialized) {  // Something unseen has filled it.
    ledger_.Spoil(value);
    value = ledger_.Lookup(tensor);
  }
  ledger_.Save(slot, value);
  observer().OnSaved(value);
  return true;
}

c10::Storage Follower::Unpack(Slot& slot) {
  const Session session(*this);
  if (step_ && CurrentBackwardPass() >= 0) SetPhase(Phase::kBackward);
  // If a tracked op has met it since, a recipe may depend on what backward does to it.
  if (!slot.value && (ledger_.Knows(slot.storage) || CurrentStream(device_) != ledger_.compute())) {
    Claim(slot);
  }
  if (!slot.value) return slot.storage;
  if (step_ && step_->plan && !slot.value->held) step_->plan->CatchUp();
  const bool only_reads = InBuiltInNode();
  const TrackedPtr source = only_reads ? ledger_.StandIn(slot.value) : slot.value;
  c10::Storage storage = ledger_.Obtain(source);
  if (const c10::Stream stream = CurrentStream(device_); stream != ledger_.compute()) {
    c10::Event restored(device_.type());
    restored.record(ledger_.compute());
    restored.block(stream);
    c10::impl::VirtualGuardImpl(device_.type()).recordDataPtrOnStream(storage.data_ptr(), stream);
    source->other_stream = true;
  }
  // A custom backward may write its result over what it saved. A compiled one says where.
  if (!only_reads && !InCompiledNode()) ledger_.Spoil(TrackedPtr(slot.value));
  observer().OnUnpacked(slot.value);
  return storage;
}

void Follower::Discard(std::unique_ptr<Slot> slot) {
  {
    const std::scoped_lock lock(discarded_mutex_);
    discarded_.push_back(std::move(slot));
    has_discarded_ = true;
  }
  // A destructor should not wait. Whoever has the lock drains the list.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) const Session session(*this);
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
    if (const TrackedPtr value = slot->value) {
      ledger_.Unsave(*slot);
      observer().OnUnsaved(*value);
    }
    Undefer(*slot);
    slot = nullptr;
    --saved_tensors_;
    if (saved_tensors_ == 0 && step_ && step_->plan && step_->phase == Phase::kBackward) {
      step_->plan->ReleaseHolds();  // A pass that fails never comes to the plan's own releases.
      // The device still has work now. At the step's end it may be waiting for the host.
      if (step_->plan->finished() && !step_->watched) ledger_.ForgetRecipes();
    }
  }
}

}  // namespace lowtide::core
