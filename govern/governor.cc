// The one owner of which limits are in force, on which device, and of where their steps end.

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "govern/limit.h"
#include "govern/routine.h"
#include "runtime/memory/device.h"

namespace lowtide::core {

class Governor final : public Guide {
 public:
  static Governor& Get() {
    static auto& governor = *new Governor;
    return governor;
  }

  absl::Status Impose(Limit& limit) {
    const std::scoped_lock lock(lock_);
    LOWTIDE_ASSIGN_OR_RETURN(const c10::Device device, ChooseDevice(limit.subject_));
    if (!MayMoveToGpu(limit, device)) LOWTIDE_RETURN_IF_ERROR(CheckDevice(limit, device));
    if (blocks_.empty()) EndStep().IgnoreError();
    limit.removed_ = false;
    standing_.push_back(limit.shared_from_this());
    if (!blocks_.empty()) return Join(limit);
    Follower::Lead();
    LOWTIDE_RETURN_IF_ERROR(Settle(limit, device));
    absl::Cleanup take_back = [&] { Remove(limit, /*recall=*/true); };
    Declare(limit.subject_);
    std::move(take_back).Cancel();
    return absl::OkStatus();
  }

  void Remove(Limit& limit, bool recall) {
    limit.removed_ = true;
    // Python may collect a model in the middle of anything. The next pass sees to it then.
    const Follower* follower = Follower::Engaged();
    if (lock_.mine() || CurrentBackwardPass() >= 0 || (follower != nullptr && follower->busy()))
      return;
    const std::scoped_lock lock(lock_);
    Purge(recall);
  }

  absl::Status Enter(Limit& limit) {
    const std::scoped_lock lock(lock_);
    if (!limit.own_) {
      LOWTIDE_ASSIGN_OR_RETURN(const c10::Device device, ChooseDevice(limit.subject_));
      LOWTIDE_RETURN_IF_ERROR(CheckDevice(limit, device));
      limit.own_ = std::make_shared<Routine>(limit.subject_, limit.options_, device);
    }
    if (pauses_ > 0) return blocks_.push_back(nullptr), absl::OkStatus();
    if (!blocks_.empty()) {
      LOWTIDE_RETURN_IF_ERROR(Join(limit));
      blocks_.push_back(limit.shared_from_this());
      return absl::OkStatus();
    }
    Report(EndStep());
    blocks_.push_back(limit.shared_from_this());
    absl::Cleanup take_back = [&] {
      blocks_.clear();
      Resume();
    };
    LOWTIDE_RETURN_IF_ERROR(BeginStep(limit, 0));
    std::move(take_back).Cancel();
    return absl::OkStatus();
  }

  absl::Status Leave(Limit& limit) {
    const std::scoped_lock lock(lock_);
    if (blocks_.empty() || (blocks_.back() && blocks_.back().get() != &limit))
      return absl::OkStatus();
    const std::shared_ptr<Limit> left = std::move(blocks_.back());
    blocks_.pop_back();
    if (!left || !blocks_.empty()) return absl::OkStatus();
    absl::Status status;
    try {
      status = EndStep();
    } catch (...) {
      Resume();
      throw;
    }
    Resume();
    return status;
  }

  // Ends a step that only waits for the next to begin. To another thread, it may only seem to.
  void CatchUp(bool only_if_strict) {
    const std::scoped_lock lock(lock_);
    if (!stepping_ || !blocks_.empty() || thread_ != std::this_thread::get_id() ||
        CurrentBackwardPass() >= 0 || (only_if_strict && !stepping_->options_.strict)) {
      return;
    }
    if (Follower::Engaged()->pass_over() && !stepping_->own_->GoesOn()) Report(EndStep());
  }

  void Pause() {
    const std::scoped_lock lock(lock_);
    if (blocks_.empty()) EndStep().IgnoreError();
    if (pauses_++ == 0 && blocks_.empty()) Resume();
  }

  void Unpause() {
    const std::scoped_lock lock(lock_);
    if (--pauses_ == 0 && blocks_.empty()) Resume();
  }

  Lock& lock() { return lock_; }

 private:
  void BeforePass(int64_t size) override {
    const std::scoped_lock lock(lock_);
    Purge(/*recall=*/true);
    asked_device_ = false;
    if (standing_.empty() || !blocks_.empty()) return;
    Follower::Lead();
    thread_ = std::this_thread::get_id();
    if (stepping_ && stepping_->own_->GoesOn()) return stepping_->own_->BeginPass();
    Report(EndStep());
    const std::shared_ptr<Limit> leader = standing_.back();
    // With no model to tell, a machine's GPU is what is meant.
    if (!leader->subject_.complete && MayMoveToGpu(*leader, leader->own_->device())) return;
    absl::Status begun = CheckDevice(*leader, leader->own_->device());
    if (begun.ok()) begun = BeginStep(*leader, size);
    if (!begun.ok() && leader->options_.fail) leader->options_.fail(begun);
  }

  void OnOtherDevice(c10::Device device, bool builds_graph) override {
    if (!(waits_for_gpu_ && device.is_cuda()) && (!builds_graph || asked_device_)) return;
    const std::scoped_lock lock(lock_);
    if (standing_.empty() || !blocks_.empty() || pauses_ > 0) return;
    const std::shared_ptr<Limit> leader = standing_.back();
    if (!waits_for_gpu_) {
      asked_device_ = true;
      if (leader->subject_.complete) {
        device = ChooseDevice(leader->subject_).value_or(leader->own_->device());
      } else if (device.is_cpu() || leader->own_->has_trained() || leader->subject_.device) {
        return;
      }
    }
    if (device == leader->own_->device()) return;
    EndStep().IgnoreError();
    Settle(*leader, device).IgnoreError();
  }

  static bool MayMoveToGpu(const Limit& limit, c10::Device device) {
    return device.is_cpu() && !limit.subject_.device && HasGpu() &&
           !(limit.own_ && limit.own_->device() == device && limit.own_->has_trained());
  }

  static absl::Status CheckDevice(const Limit& limit, c10::Device device) {
    const Plan* plan = limit.options_.plan.get();
    const std::string type = c10::DeviceTypeName(device.type(), /*lower_case=*/true);
    if (plan == nullptr || plan->device_type == type) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("The plan was made for ", plan->device_type, ", but the model is on ", type,
                     ". Profile and plan on the device that you train on."));
  }

  // Puts the newest standing limit in force on that device, with no step open.
  absl::Status Settle(Limit& leader, c10::Device device) {
    if (!leader.own_ || leader.own_->device() != device) {
      leader.own_ = std::make_shared<Routine>(leader.subject_, leader.options_, device);
    }
    return pauses_ > 0 ? absl::OkStatus() : Engage(leader);
  }

  absl::Status Engage(Limit& leader, bool for_step = false) {
    Routine& routine = *leader.own_;
    for (const std::shared_ptr<Limit>& other : standing_) {
      if (other.get() != &leader) routine.Share(other->options_);
    }
    Regime regime = routine.RegimeFor(blocks_.empty() ? this : nullptr);
    waits_for_gpu_ = blocks_.empty() && MayMoveToGpu(leader, routine.device());
    if (waits_for_gpu_ && !for_step) regime.limit_bytes = kNoLimit;
    Follower* const before = Follower::Engaged();
    Follower& follower = Follower::For(routine.device());
    LOWTIDE_RETURN_IF_ERROR(follower.Engage(std::move(regime)));
    if (before != nullptr && before != &follower) before->Disengage();
    engaged_ = &follower;
    return absl::OkStatus();
  }

  // After a block or a pause, or when the standing limits have changed.
  void Resume() {
    if (!standing_.empty() && pauses_ == 0) {
      Limit& leader = *standing_.back();
      const auto device = leader.own_ ? leader.own_->device() : ChooseDevice(leader.subject_);
      if (device.ok() && Settle(leader, *device).ok()) return;
    }
    if (Follower* follower = std::exchange(engaged_, nullptr)) follower->Disengage();
  }

  void Purge(bool recall) {
    const auto removed = [](const std::shared_ptr<Limit>& limit) { return limit->removed_.load(); };
    if (std::ranges::none_of(standing_, removed)) return;
    const std::vector<std::shared_ptr<Limit>> before = standing_;
    std::erase_if(standing_, removed);
    if (!blocks_.empty()) return;
    Follower* const follower = engaged_;
    const auto resume = [&] {
      Resume();
      if (recall && follower != nullptr) follower->RecallAll();
    };
    try {
      EndStep().IgnoreError();
    } catch (...) {
      resume();
      throw;
    }
    resume();
  }

  absl::Status BeginStep(Limit& leader, int64_t size) {
    Follower::Lead();
    thread_ = std::this_thread::get_id();
    LOWTIDE_RETURN_IF_ERROR(Engage(leader, /*for_step=*/true));
    leader.own_->BeginStep(size);
    stepping_ = leader.shared_from_this();
    Enlist(leader);
    for (const std::shared_ptr<Limit>& other : standing_) {
      if (other.get() == &leader) continue;
      if (leader.own_->measuring() || other->last_ != leader.own_) Declare(other->subject_);
      Enlist(*other);
    }
    return absl::OkStatus();
  }

  void Enlist(Limit& limit) {
    limit.last_ = stepping_->own_;
    if (!limit.in_step_.exchange(true)) enlisted_.push_back(limit.shared_from_this());
  }

  absl::Status Join(Limit& limit) {
    if (!stepping_) return absl::OkStatus();
    if (limit.own_ && limit.own_->device() != stepping_->own_->device()) {
      return absl::FailedPreconditionError(
          absl::StrCat("One step cannot have budgets on both ", stepping_->own_->device().str(),
                       " and ", limit.own_->device().str(), ". Use one process for each device."));
    }
    Enlist(limit);
    stepping_->own_->Share(limit.options_);
    return Engage(*stepping_, /*for_step=*/true);
  }

  absl::Status EndStep() {
    if (!stepping_) return absl::OkStatus();
    ended_ = std::exchange(stepping_, nullptr);
    const std::shared_ptr<Routine> routine = ended_.lock()->own_;
    const absl::Cleanup count = [&, enlisted = std::exchange(enlisted_, {})] {
      for (const std::shared_ptr<Limit>& limit : enlisted) {
        limit->peak_bytes_ = std::max(limit->peak_bytes_.load(), routine->last_step().peak_bytes);
        limit->in_step_ = false;
      }
    };
    return routine->EndStep();
  }

  void Report(const absl::Status& verdict) {
    const std::shared_ptr<Limit> limit = ended_.lock();
    if (!verdict.ok() && limit && limit->options_.fail) limit->options_.fail(verdict);
  }

  // Taken before the runtime's lock, never after.
  Lock lock_;
  std::vector<std::shared_ptr<Limit>> standing_;  // The newest leads.
  std::vector<std::shared_ptr<Limit>> blocks_;    // The outermost leads. Null for a paused one.
  int pauses_ = 0;
  Follower* engaged_ = nullptr;
  std::atomic<bool> waits_for_gpu_ = false;  // The model has yet to be made, or moved there.
  std::atomic<bool> asked_device_ = false;   // In this pass.

  std::shared_ptr<Limit> stepping_;  // Whose step is open.
  std::weak_ptr<Limit> ended_;
  std::vector<std::shared_ptr<Limit>> enlisted_;
  std::thread::id thread_;
};

absl::StatusOr<std::shared_ptr<Limit>> Limit::Create(Subject subject, LimitOptions options) {
  if (!options.budget && !options.plan) {
    return absl::InvalidArgumentError("Give a budget, such as \"20GiB\" or \"50%\", or a plan.");
  }
  if (options.plan) {
    LOWTIDE_RETURN_IF_ERROR(CheckPlanIsFor(*options.plan, subject));
    options.strategy = options.plan->strategy;
  }
  // A CPU's memory is counted from here on. The model may yet move, so no error is final.
  ChooseDevice(subject).IgnoreError();
  return std::make_shared<Limit>(std::move(subject), std::move(options));
}

Limit::Limit(Subject subject, LimitOptions options)
    : subject_(std::move(subject)), options_(std::move(options)) {}

Limit::~Limit() {
  if (!own_ || removed_) return;
  Follower& follower = Follower::For(own_->device());
  try {
    if (Follower::Engaged() == nullptr && !follower.busy()) follower.RecallAll();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call says so.
  }
}

absl::Status Limit::Impose() { return Governor::Get().Impose(*this); }
void Limit::Remove(bool recall) { Governor::Get().Remove(*shared_from_this(), recall); }
absl::Status Limit::BeginStep() { return Governor::Get().Enter(*this); }
absl::Status Limit::EndStep() { return Governor::Get().Leave(*this); }

bool Limit::measuring() const {
  const std::scoped_lock lock(Governor::Get().lock());
  return last_ && last_->measuring();
}

int64_t Limit::peak_bytes() const {
  Follower* follower = in_step_ ? Follower::Engaged() : nullptr;
  const std::optional<StepStats> open = follower != nullptr ? follower->stats() : std::nullopt;
  return std::max(peak_bytes_.load(), open ? open->peak_bytes : 0);
}

StepStats Limit::last_step() {
  const std::scoped_lock lock(Governor::Get().lock());
  Governor::Get().CatchUp(/*only_if_strict=*/false);
  return last_ ? last_->last_training_step() : StepStats();
}

std::shared_ptr<const Profile> Limit::profile() {
  const std::scoped_lock lock(Governor::Get().lock());
  Governor::Get().CatchUp(/*only_if_strict=*/false);
  return last_ ? last_->profile() : nullptr;
}

std::shared_ptr<const Plan> Limit::plan() {
  const std::scoped_lock lock(Governor::Get().lock());
  Governor::Get().CatchUp(/*only_if_strict=*/false);
  return last_ ? last_->plan() : options_.plan;
}

void AfterOptimizer() { Governor::Get().CatchUp(/*only_if_strict=*/true); }

LimitsPaused::LimitsPaused() { Governor::Get().Pause(); }
LimitsPaused::~LimitsPaused() { Governor::Get().Unpause(); }

}  // namespace lowtide::core
