// Follower: steps, and the making of room.

#include "runtime/follower.h"

#include <ATen/Parallel.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/status.h"
#include "base/units.h"
#include "graph/names.h"
#include "runtime/follower_state.h"
#include "runtime/memory/device.h"
#include "runtime/on_demand.h"
#include "runtime/shortage.h"

namespace lowtide::core {
namespace {

// Whoever has the lock may be waiting for one that the allocating thread has.
constexpr std::chrono::milliseconds kPatience(200);

std::atomic<Follower*> engaged_follower = nullptr;
std::atomic<std::thread::id> leader;

struct Followers {
  static Followers& Get() {
    static auto& followers = *new Followers;
    return followers;
  }
  std::mutex mutex;
  std::unordered_map<c10::Device, Follower*> by_device;
};

}  // namespace

Follower& Follower::For(c10::Device device) {
  Backend::For(device);  // First, as starting CUDA may take the interpreter's lock.
  Followers& followers = Followers::Get();
  const std::scoped_lock lock(followers.mutex);
  if (followers.by_device.empty()) WatchForks();
  Follower*& follower = followers.by_device[device];
  if (follower == nullptr) follower = new Follower(device);
  return *follower;
}

Follower* Follower::Engaged() { return engaged_follower.load(); }

Follower::Follower(c10::Device device)
    : device_(device),
      backend_(Backend::For(device)),
      allocator_(backend_, *this),
      pager_(device, allocator_, lock_),
      lineage_(device, pager_, [this](const TrackedPtr& value) {
        if (step_ && step_->options.policy) step_->options.policy->Rebind(value);
        observer().OnSpoiled(value);
      }) {
  backend_.SetFront(*this);
}

Follower::~Follower() = default;

// A child, such as a data loader's worker, is left alone unless it builds a graph.
void Follower::WatchForks() {
  static const auto after = [](bool in_child) {
    for (const auto& [device, follower] : Followers::Get().by_device) {
      follower->pager_.AfterFork(in_child);
      if (in_child && device.is_cpu()) follower->allocator_.SetLimit(kNoLimit);
      if (in_child) follower->pass_over_ = true;
      follower->lock_.unlock();
    }
    if (in_child) Intercept(nullptr);
    Followers::Get().mutex.unlock();
  };
  pthread_atfork(
      [] {
        Followers::Get().mutex.lock();
        for (const auto& [device, follower] : Followers::Get().by_device) {
          follower->lock_.lock();
          follower->pager_.BeforeFork();
        }
      },
      [] { after(false); }, [] { after(true); });
}

void Follower::Lead() { leader = std::this_thread::get_id(); }

bool Follower::Leads() const {
  return engaged_follower.load(std::memory_order_relaxed) == this &&
         (leader.load(std::memory_order_relaxed) == std::this_thread::get_id() ||
          CurrentBackwardPass() >= 0);
}

Observer& Follower::observer() {
  static Observer nobody;
  return step_ && step_->options.observer != nullptr ? *step_->options.observer : nobody;
}

absl::Status Follower::Engage(Regime regime) {
  LOWTIDE_RETURN_IF_ERROR(InstallInterception());
  static const absl::Status wires = CheckTripwire();
  LOWTIDE_RETURN_IF_ERROR(wires);
  WatchSaves();
  WatchLosses();
  {
    const Session session(*this);
    Intercept(this);
    if (regime.host != regime_.host) {
      // A new limit. What was launched before it, on any stream, has gone unseen.
      if (!pager_.frozen()) pager_.link().Finish();
      pager_.heap().Configure(regime.host->limit_bytes, regime.host->swap_dir);
      lasting_settings_.emplace(Settings::Scope{.device = device_.type()});
      missed_hooks_ = false;
    }
    regime_ = std::move(regime);
    guide_ = regime_.guide;
    allocator_.SetLimit(regime_.limit_bytes);
    engaged_follower = this;
    active_ = true;
  }
  return absl::OkStatus();
}

void Follower::Disengage() {
  {
    const Session session(*this);
    if (Engaged() == this) engaged_follower = nullptr;
    guide_ = nullptr;
    allocator_.SetLimit(kNoLimit);
  }
  RetireIfDone();
}

void Follower::RetireIfDone() {
  const Session session(*this);
  if (Engaged() == this || lineage_.has_armed_values() || pager_.homes() > 0) return;
  pager_.ReleaseResidents();
  active_ = false;
  if (Engaged() == nullptr) Intercept(nullptr);
}

void Follower::RecallAll(int64_t most_bytes) {
  {
    const Session session(*this);
    if (Engaged() == this) return;
    const ReachScope reach(Reach::kNothing);
    // A tenth of the device is left for the program to work in.
    int64_t room_bytes =
        std::min(most_bytes, backend_.CapacityBytes() / 10 * 9) - allocator_.LiveBytes();
    for (const BufferPtr& buffer : pager_.All()) {
      const TrackedPtr value = lineage_.Of(*buffer);
      if (value && Lineage::Idle(*value)) continue;
      pager_.Revoke(*buffer, Lease::kStep);
      if (!buffer->block) room_bytes -= buffer->counted_bytes;
      if (buffer->block || room_bytes >= 0) pager_.Recall(*buffer);
    }
    pager_.EndStep();
    pager_.EndStep();  // For the leases of collectives.
    pager_.TrimHeap(/*at_once=*/true);
  }
  RetireIfDone();
}

void Follower::BeginStep(StepOptions options) {
  const Session session(*this);
  lineage_.EndStep();
  pager_.EndStep();
  lineage_.set_compute(CurrentStream(device_));
  step_ = std::make_shared<Step>();
  Step& step = *step_;
  step.options = std::move(options);
  step.watched = step.options.observer != nullptr && step.options.observer->watches_ops();
  const Policy* policy = step.options.policy.get();
  if (policy != nullptr) {
    step.options.policy->Rewind(OpId(0));
    const Plan& plan = policy->plan();
    const int64_t surprise_bytes = plan.host_bytes + plan.peak_bytes - plan.start_bytes;
    step.skims = step.options.policy->cursor().rehearsed() &&
                 (policy->pages() || pager_.heap().usage().limit_bytes >= surprise_bytes);
  }
  step.least_wired_bytes = policy != nullptr && policy->pages() ? 0 : split_logits_bytes_ / 2;
  split_logits_bytes_ = kNoLimit;
  splits_lists_ = !step.options.phases_only &&
                  (policy == nullptr || policy->pages() || step.watched || pager_.homes() > 0);
  lineage_.set_shares_repeats(!step.watched);
  step.stale_until = std::exchange(last_step_clock_, pager_.clock());
  step.traffic_before = pager_.traffic();
  step.recomputed_before = lineage_.recomputed_bytes();
  StartPass();
  {
    const ReachScope reach(Reach::kAll);
    allocator_.MakeRoom(0);
  }
  step.stats = {};
  allocator_.ResetPeak();
  pager_.heap().TakeHighWater();
  step.phase_range = backend_.BeginRange(Name(Phase::kForward).c_str());
  observer().OnPhase(Phase::kForward);
}

void Follower::Resume(std::optional<OpId> op, Observer* observer) {
  const Session session(*this);
  if (!step_) return;
  if (op && step_->options.policy) step_->options.policy->Rewind(*op);
  step_->options.observer = observer;
  step_->watched = observer != nullptr && observer->watches_ops();
  lineage_.set_shares_repeats(!step_->watched);
}

StepStats Follower::EndStep() {
  const Session session(*this);
  if (!step_) return {};
  observer().OnStepEnd(pager_);
  const StepStats result = *stats();
  if (Policy* policy = step_->options.policy.get()) {
    policy->ReleaseHolds();
    policy->cursor().set_rehearsed(result.passes > 0 && result.unmatched_ops == 0 &&
                                   (result.unplanned_evictions == 0 || policy->pages()));
  }
  backend_.EndRange(step_->phase_range);
  UnpinAll();
  step_ = nullptr;
  pass_over_ = splits_lists_ = true;
  lineage_.ForgetRecipes();
  return result;
}

std::optional<StepStats> Follower::stats() {
  const Session session(*this);
  if (!step_) return std::nullopt;
  StepStats& stats = step_->stats;
  const Pager::Traffic traffic = pager_.traffic();
  stats.peak_bytes = allocator_.peak_bytes();
  stats.swapped_bytes = traffic.out_bytes - step_->traffic_before.out_bytes;
  stats.fetched_bytes = traffic.in_bytes - step_->traffic_before.in_bytes;
  stats.spilled_bytes = traffic.spilled_bytes - step_->traffic_before.spilled_bytes;
  stats.recomputed_bytes = lineage_.recomputed_bytes() - step_->recomputed_before;
  stats.host_bytes = std::max(stats.host_bytes, pager_.heap().TakeHighWater());
  stats.host_reserved_bytes = pager_.heap().usage().reserved_bytes;
  stats.out_of_memory_bytes = allocator_.ran_out_bytes();
  return stats;
}

void Follower::Declare(const at::TensorBase& tensor, Kind kind) {
  const Session session(*this);
  if (!IsPlain(tensor) || !HasBytesOn(tensor, device_)) return;
  // A small buffer is copied into each recipe instead: it is the kind that raw kernels update.
  const bool weight = kind == Kind::kParameter ||
                      (kind == Kind::kBuffer && tensor.nbytes() > Recipe::kMostCopiedBytes);
  const BufferPtr buffer = Meet(tensor, weight);
  const TrackedPtr known = lineage_.Lookup(tensor.storage());
  (known ? known : lineage_.Add(tensor.storage(), buffer))->weight = weight;
  Resolve(tensor, buffer)->external = true;
  const ReachScope reach(Reach::kAll);
  allocator_.MakeRoom(0);
}

void Follower::MarkPhase(Phase phase) {
  const Session session(*this);
  if (!step_) return;
  step_->stats.updated |= phase == Phase::kOptimizer;
  // A checkpointed module, or an optimizer in a gradient hook, runs inside backward.
  if (CurrentBackwardPass() < 0) SetPhase(phase);
}

void Follower::SetPhase(Phase phase) {
  if (std::exchange(step_->phase, phase) == phase) return;
  if (step_->watched) pager_.PollAll();
  step_->backward_since = phase == Phase::kBackward ? pager_.clock() : kNoLimit;
  if (phase == Phase::kBackward) {
    lasting_settings_.emplace(Settings::Scope{.device = device_.type()});
    step_->stats.graph_lives = saves_of_pass_ > 0;
    if (!pass_over_.exchange(true)) ++step_->stats.passes;
  }
  backend_.EndRange(step_->phase_range);
  step_->phase_range = backend_.BeginRange(Name(phase).c_str());
  observer().OnPhase(phase);
}

void Follower::BeginPass(int64_t size) {
  Guide* guide = guide_;
  if (guide == nullptr || !pass_over_ || CurrentBackwardPass() >= 0) return;
  if (!Leads()) {  // The thread that has been training may not be done.
    const Session session(*this);
    if (step_ && step_->phase == Phase::kBackward && (step_->op_running || saves_of_pass_ > 0))
      return;
  }
  guide->BeforePass(size);
  const Session session(*this);
  if (!step_) return;
  StartPass();
  SetPhase(Phase::kForward);
}

void Follower::StartPass() {
  pass_over_ = false;
  step_->pass_ops = 0;
  // A gradient penalty's second pass goes on with the graph of its first.
  if (step_->stats.graph_lives) return;
  ++pass_;
  saves_of_pass_ = 0;
}

std::shared_ptr<Policy> Follower::MakePolicy(std::shared_ptr<const Plan> plan) {
  return std::make_shared<Policy>(std::move(plan), pager_, lineage_);
}

void Follower::WithMemory(absl::FunctionRef<void(Allocator&, Pager&)> use) {
  const Session session(*this);
  const ReachScope reach(Reach::kAll);
  use(allocator_, pager_);
}

// --- Making room ---

c10::DataPtr Follower::Allocate(int64_t bytes) {
  if (!active_ || pager_.frozen()) return backend_.AllocateBlock(bytes);
  const Shortage shortage = KernelContext::current.shortage;
  const bool greedy = shortage == Shortage::kRefuse && bytes > allocator_.limit_bytes() / 2;
  c10::DataPtr data = greedy ? c10::DataPtr() : allocator_.Allocate(bytes, shortage);
  TORCH_CHECK_WITH(OutOfMemoryError, data || bytes == 0, "Lowtide's budget has no room for ",
                   FormatBytes(bytes), ".");
  if (!measures_op_) return data;
  if (const std::unique_lock lock(lock_, std::try_to_lock); lock) {
    plain_peak_bytes_ = std::max(plain_peak_bytes_, PlainBytes());
  }
  return data;
}

// What plain PyTorch would have allocated now.
int64_t Follower::PlainBytes() {
  pager_.Drain();
  return allocator_.LiveBytes() + pager_.away_bytes() + lineage_.SavingBytes();
}

bool Follower::Reclaim(int64_t bytes) {
  if (ReachScope::current() == Reach::kNothing) return false;
  // A kernel's helper threads are waited for by the thread that may have the lock.
  if (!(at::in_parallel_region() ? lock_.try_lock() : lock_.try_lock_for(kPatience))) return false;
  const std::scoped_lock lock(std::adopt_lock, lock_);
  const Interruption interruption(observer());
  const int64_t live_bytes = allocator_.LiveBytes();
  const Session session(*this);
  bytes -= live_bytes - allocator_.LiveBytes();  // What was waiting to be freed.
  // If the budget is far out of reach, giving up checkpoints only moves the peak into backward.
  const int64_t limit_bytes = allocator_.limit_bytes();
  const bool within_reach = limit_bytes - limit_bytes / 8 <= regime_.limit_bytes;
  return bytes <= 0 || Evict(bytes, /*urgent=*/within_reach) > 0;
}

// What the program has may move here if it might as well have been paged.
void Follower::Compact(int64_t bytes) {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return;
  const Interruption interruption(observer());
  const Session session(*this);
  const Reach reach = ReachScope::current();
  const bool pages = (reach == Reach::kAll || reach == Reach::kStale) &&
                     pager_.heap().usage().used_bytes > pager_.fleeting_home_bytes();
  pager_.Compact(bytes, [&](Buffer& buffer) {
    if (buffer.place == Place::kBoth || (pages && (buffer.moved || !buffer.exposed))) return true;
    const TrackedPtr value = lineage_.Of(buffer);
    return value && !value->weight && Lineage::Idle(*value);
  });
}

int Follower::Evict(int64_t bytes, bool urgent) {
  const ScopedRange range(backend_, "lowtide evict on demand");
  Demand demand{.bytes = bytes, .reach = ReachScope::current(), .urgent = urgent};
  if (step_) {
    demand.may_recompute = step_->options.may_recompute;
    demand.prefer = step_->options.prefer;
    demand.pages = step_->options.policy && step_->options.policy->pages();
    demand.stale_until = step_->stale_until;
    demand.backward_since = step_->backward_since;
  }
  if (!demand.pages) StopSkimming();
  const int evictions = EvictOnDemand(pager_, lineage_, demand);
  if (step_) step_->stats.unplanned_evictions += evictions;
  return evictions;
}

c10::DataPtr Follower::Spill(int64_t bytes) {
  c10::DataPtr home = pager_.Spill(bytes);
  if (home || ReachScope::current() == Reach::kNothing) return home;
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return home;
  const Interruption interruption(observer());
  const Session session(*this);
  // The host may be full of gaps that are too small, or of what can be recomputed.
  const auto spills = [&] {
    home = pager_.Spill(bytes);
    if (!home && pager_.CompactHost()) home = pager_.Spill(bytes);
    return static_cast<bool>(home);
  };
  if (!spills() && step_ && step_->options.may_recompute) {
    step_->stats.unplanned_evictions += ClearHostOnDemand(pager_, lineage_, bytes, spills);
  }
  return home;
}

std::string Follower::DescribeShortage() {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return ShortageText(host(), {}, Observer());
  const Session session(*this);
  return ShortageText(host(), pager_.All(), observer());
}

void Follower::RecordStream(const void* address, c10::Stream stream) {
  const std::scoped_lock lock(lock_);
  pager_.Drain();
  pager_.RecordStream(address, stream);
}

// A captured kernel runs only when its graph is replayed, unseen. So nothing may wait for a rerun.
void Follower::OnPrivatePool(bool in_use) {
  const Session session(*this);
  if (in_use && !pager_.frozen()) {
    for (const Save* save : saves_) {
      if (save->claim.value) lineage_.Obtain(TrackedPtr(save->claim.value));
    }
  }
  pager_.Freeze(in_use);
}

}  // namespace lowtide::core
