#include "profiler/governor.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "graph/status.h"
#include "planner/planner.h"
#include "profiler/ceiling.h"
#include "profiler/recorder.h"
#include "runtime/device.h"
#include "runtime/follower.h"

namespace lowtide::core {
namespace {

// A step is measured again if its inputs, or the memory that it starts with, are larger by this
// share than any measured so far.
constexpr double kClearlyLarger = 1.05;
constexpr double kClearlyFuller = 0.01;  // Of the budget.

// The first step's times include loading kernels and tuning them, so the second is measured too.
constexpr int kFirstMeasurements = 2;

// The step after a measured one that is timed by phase. The first pins memory and skims no op.
constexpr int kCalibrationStep = 2;

class RunGovernor final : public Governor {
 public:
  RunGovernor(Subject subject, GovernorOptions options, c10::Device device,
              std::shared_ptr<SwapTier> tier)
      : subject_(std::move(subject)),
        options_(std::move(options)),
        device_(device),
        capacity_bytes_(CapacityBytes(device)),
        tier_(std::move(tier)),
        ceiling_(Backend::For(device)) {
    if (!options_.plan) return;
    Adopt(options_.plan);
    unplanned_peak_bytes_ = options_.plan->unplanned_peak_bytes;
    measured_start_bytes_ = options_.plan->start_bytes;
    measurements_ = kFirstMeasurements;
  }

  ~RunGovernor() override {
    for (RunGovernor* guest : guests_) guest->host_ = nullptr;
    if (host_ != nullptr) std::erase(host_->guests_, this);
    if (leads()) Close();
  }

  absl::Status BeginStep(int64_t size) override {
    if (leader_ != nullptr) return Join(*leader_);
    if (host_ != nullptr) std::erase(std::exchange(host_, nullptr)->guests_, this);
    Replan();
    size_ = size;
    start_bytes_ = AllocatedBytes(device_);
    if (ShouldMeasure()) recorder_ = std::make_unique<Recorder>(subject_, device_);
    if (!recorder_ && ++steps_on_profile_ == kCalibrationStep && !device_.is_cpu())
      timer_ = std::make_unique<PhaseTimer>(device_);
    absl::Status begun = Follower::For(device_).BeginStep(
        {.budget_bytes = TargetBytes(),
         .plan = cursor_.get(),
         .tier = options_.strategy == Strategy::kRecompute ? nullptr : tier_.get(),
         .prefer = options_.strategy == Strategy::kSwap ? Method::kSwap : Method::kRecompute,
         .may_recompute = options_.strategy != Strategy::kSwap,
         .observer = recorder_ ? static_cast<Observer*>(recorder_.get()) : timer_.get(),
         .auditor = &auditor_,
         .audits = steps_ == 0,
         .weights_declared = subject_.tensors && subject_.complete});
    if (!begun.ok()) {
      recorder_ = nullptr;
      timer_ = nullptr;
      return begun;
    }
    leader_ = this;
    ceiling_.BeginStep();
    if (subject_.partitioner)
      subject_.partitioner->BeginStep(AimBytes(), start_bytes_, measuring());
    if (steps_++ == 0 || recorder_) Declare(subject_);
    return absl::OkStatus();
  }

  absl::Status EndStep() override {
    if (joins_ > 0) {
      --joins_;
      return absl::OkStatus();
    }
    if (!leads()) return absl::OkStatus();
    Close();
    peak_bytes_ = std::max(peak_bytes_, last_step_.peak_bytes);
    for (RunGovernor* guest : guests_)
      guest->peak_bytes_ = std::max(guest->peak_bytes_, last_step_.peak_bytes);
    if (const auto timer = std::exchange(timer_, nullptr)) Calibrate(*timer);
    ceiling_.EndStep(last_step_, plan_.get(), [&](int64_t bytes) { return SecondsAt(bytes); });
    Learn(std::exchange(recorder_, nullptr));
    return Judge();
  }

  bool leads() const override { return leader_ == this; }
  bool measuring() const override { return recorder_ != nullptr; }
  const StepStats& last_step() const override {
    return host_ != nullptr ? host_->last_step_ : last_step_;
  }
  int64_t peak_bytes() const override { return peak_bytes_; }

  std::shared_ptr<const Profile> profile() const override {
    return profile_ || host_ == nullptr ? profile_ : host_->profile_;
  }

  std::shared_ptr<const Plan> plan() override {
    if (!leads()) Replan();
    return plan_ || host_ == nullptr ? plan_ : host_->plan();
  }

 private:
  absl::Status Join(RunGovernor& leader) {
    if (leader.device_ != device_) {
      return absl::FailedPreconditionError(
          absl::StrCat("One step cannot have budgets on both ", leader.device_.str(), " and ",
                       device_.str(), ". Use one process for each device."));
    }
    ++joins_;
    if (&leader == this || host_ == &leader) return absl::OkStatus();
    if (host_ != nullptr) std::erase(host_->guests_, this);
    host_ = &leader;
    leader.guests_.push_back(this);
    Declare(subject_);
    Follower::For(device_).Tighten(leader.BudgetBytes());
    return absl::OkStatus();
  }

  void Close() {
    last_step_ = Follower::For(device_).EndStep();
    leader_ = nullptr;
  }

  // A percentage is 0 until a step has been measured: that step evicts all it can.
  int64_t BudgetBytes() const {
    const auto of = [&](const GovernorOptions& options) {
      return options.budget ? options.budget->Resolve(unplanned_peak_bytes_, capacity_bytes_)
                            : options.plan->budget_bytes;
    };
    int64_t bytes = of(options_);
    for (const RunGovernor* guest : guests_) bytes = std::min(bytes, of(guest->options_));
    return bytes;
  }

  // What plans are made for: less than the budget if the allocator cannot hold that much.
  int64_t AimBytes() const { return std::min(BudgetBytes(), ceiling_.bytes()); }

  // If the budget is out of reach, the guard must not fight the plan that comes closest. It adds
  // jitter to what it expects of each op, for which that plan has no margin.
  int64_t TargetBytes() const {
    const bool settled = plan_ && plan_ != options_.plan && plan_->peak_bytes > AimBytes();
    if (!settled) return AimBytes();
    return plan_->peak_bytes + Backend::For(device_).JitterBytes(plan_->peak_bytes);
  }

  bool ShouldMeasure() const {
    if (!options_.replan) return false;
    const double growth = static_cast<double>(start_bytes_ - measured_start_bytes_);
    return measurements_ < kFirstMeasurements || (outgrown_ && steps_ >= next_remeasure_step_) ||
           growth > kClearlyFuller * static_cast<double>(TargetBytes()) ||
           (measured_size_ > 0 &&
            static_cast<double>(size_) > kClearlyLarger * static_cast<double>(measured_size_));
  }

  void Learn(std::unique_ptr<Recorder> recorder) {
    Partitioner* const partitioner = subject_.partitioner.get();
    if (!recorder) {
      // New kernels need room once, to be tuned.
      const bool short_of_room = last_step_.unplanned_evictions > 0 &&
                                 (partitioner == nullptr || !partitioner->Compiled());
      outgrown_ |= short_of_room || last_step_.peak_bytes > TargetBytes();
      return;
    }
    if (!last_step_.saw_backward || recorder->overflowed()) return;
    auto measured = std::make_shared<const Profile>(
        recorder->Finish(*tier_, last_step_.peak_bytes - AllocatedBytes(device_)));
    // Steps that never settle, as with a mixture of experts, are measured ever more rarely.
    if (std::exchange(outgrown_, false)) next_remeasure_step_ = 2 * steps_;
    measured_start_bytes_ = std::max(measured_start_bytes_, start_bytes_);
    const int64_t peak_bytes =
        partitioner != nullptr ? partitioner->UnplannedPeakBytes(*measured) : PeakBytes(*measured);
    const bool largest = !profile_ || peak_bytes >= profile_peak_bytes_ - peak_bytes / 100;
    // The first step's peak may be that of the search for the fastest convolutions.
    if (measurements_ == 1 && at::globalContext().benchmarkCuDNN()) unplanned_peak_bytes_ = 0;
    unplanned_peak_bytes_ = std::max(unplanned_peak_bytes_, peak_bytes);
    if (++measurements_ <= kFirstMeasurements) measured_size_ = 0;
    measured_size_ = std::max(measured_size_, size_);
    if (largest || measurements_ <= kFirstMeasurements) {
      profile_ = std::move(measured);
      planned_for_.reset();
      steps_on_profile_ = 0;
      profile_peak_bytes_ = peak_bytes;
      if (partitioner != nullptr) Repartition(*partitioner);
    }
  }

  void Repartition(Partitioner& partitioner) {
    partitions_ = partitioner.Partitions();
    if (partitioner.Compiled()) measurements_ = std::min(measurements_, kFirstMeasurements - 1);
    if (!partitioner.Revise(*profile_, PlanningOptions())) return;
    measurements_ = 0;
    profile_ = nullptr;
    plan_ = nullptr;
    cursor_ = nullptr;
  }

  // A plan made for a host that seems slower than it is takes reruns to be free.
  void Calibrate(const PhaseTimer& timer) {
    if (!profile_ || !last_step_.saw_backward || last_step_.unmatched_ops > 0) return;
    Profile calibrated = *profile_;
    if (!timer.Calibrate(calibrated.graph)) return;
    profile_ = std::make_shared<const Profile>(std::move(calibrated));
    planned_for_.reset();
  }

  PlanOptions PlanningOptions() const {
    return {.budget_bytes = std::max<int64_t>(AimBytes(), 1),
            .strategy = options_.strategy,
            .host_limit_bytes = tier_->limit_bytes(),
            .settle = true};
  }

  std::optional<double> SecondsAt(int64_t bytes) const {
    if (!profile_) return std::nullopt;
    PlanOptions options = PlanningOptions();
    options.budget_bytes = bytes;
    options.settle = false;
    const absl::StatusOr<Plan> plan = MakePlan(*profile_, options);
    return plan.ok() ? std::optional(plan->step_seconds) : std::nullopt;
  }

  void Replan() {
    const std::pair<int64_t, int64_t> limits(AimBytes(), tier_->limit_bytes());
    if (!profile_ || std::exchange(planned_for_, limits) == limits) return;
    absl::StatusOr<Plan> made = MakePlan(*profile_, PlanningOptions());
    if (made.ok() && !partitions_.empty()) {
      made->partitions = partitions_;
      made->unplanned_peak_bytes = std::max(made->unplanned_peak_bytes, profile_peak_bytes_);
    }
    if (made.ok()) return Adopt(std::make_shared<const Plan>(*std::move(made)));
    if (std::exchange(warned_of_planner_, true) || !options_.warn) return;
    options_.warn(
        absl::StrCat("No plan could be made, so Lowtide evicts on demand, which is slower. ",
                     made.status().message()));
  }

  void Adopt(std::shared_ptr<const Plan> plan) {
    cursor_ = std::make_unique<PlanCursor>(plan);
    plan_ = std::move(plan);
  }

  absl::Status Judge() {
    const int64_t budget_bytes = BudgetBytes();
    const bool known = budget_bytes > 0 || unplanned_peak_bytes_ > 0;
    if (!known || last_step_.peak_bytes <= budget_bytes) return absl::OkStatus();
    if (!options_.strict && (warned_ || !options_.warn)) return absl::OkStatus();
    Replan();
    std::string message = absl::StrCat("A step peaked at ", FormatBytes(last_step_.peak_bytes),
                                       ", ", FormatBytes(last_step_.peak_bytes - budget_bytes),
                                       " over the budget of ", FormatBytes(budget_bytes), ". ");
    if (!tier_->failure().ok()) absl::StrAppend(&message, tier_->failure().message(), " ");
    if (profile_ && plan_ && plan_->peak_bytes > budget_bytes) {
      absl::StrAppend(&message, ExplainShortfall(*profile_, *plan_, PlanningOptions()));
    } else {
      absl::StrAppend(&message, "No plan covered that step, and all that could be evicted was. If ",
                      "it happens again, raise the budget or the host limit.");
    }
    if (options_.strict) return absl::ResourceExhaustedError(message);
    warned_ = true;
    options_.warn(message);
    return absl::OkStatus();
  }

  static inline RunGovernor* leader_ = nullptr;  // Whose step is open.

  Subject subject_;
  GovernorOptions options_;
  c10::Device device_;
  int64_t capacity_bytes_;
  std::shared_ptr<SwapTier> tier_;
  Ceiling ceiling_;

  RunGovernor* host_ = nullptr;  // Whose steps this one joins.
  std::vector<RunGovernor*> guests_;
  int joins_ = 0;

  std::shared_ptr<const Profile> profile_;
  // Of the profiled step: its peak with PyTorch's own partitions, and those that it had.
  int64_t profile_peak_bytes_ = 0;
  std::vector<PlannedPartition> partitions_;
  std::shared_ptr<const Plan> plan_;
  std::unique_ptr<PlanCursor> cursor_;
  std::optional<std::pair<int64_t, int64_t>> planned_for_;  // Budget and host limit.
  int64_t unplanned_peak_bytes_ = 0;

  Auditor auditor_;
  std::unique_ptr<Recorder> recorder_;
  std::unique_ptr<PhaseTimer> timer_;
  int64_t steps_on_profile_ = 0;
  int64_t steps_ = 0;
  int64_t size_ = 0;
  int64_t start_bytes_ = 0;
  int measurements_ = 0;
  int64_t measured_size_ = 0;
  int64_t measured_start_bytes_ = 0;
  bool outgrown_ = false;
  int64_t next_remeasure_step_ = 0;

  StepStats last_step_;
  int64_t peak_bytes_ = 0;
  bool warned_ = false;
  bool warned_of_planner_ = false;
};

absl::Status CheckPlanFits(const Plan& plan, const Subject& subject, c10::Device device) {
  LOWTIDE_RETURN_IF_ERROR(CheckPlanIsFor(plan, subject));
  const std::string type = c10::DeviceTypeName(device.type(), /*lower_case=*/true);
  if (plan.device_type != type) {
    return absl::InvalidArgumentError(
        absl::StrCat("The plan was made for ", plan.device_type, ", but the model is on ", type,
                     ". Profile and plan on the device that you train on."));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Governor>> Governor::Create(Subject subject,
                                                           GovernorOptions options) {
  if (!options.budget && !options.plan) {
    return absl::InvalidArgumentError("Give a budget, such as \"20GiB\" or \"50%\", or a plan.");
  }
  LOWTIDE_ASSIGN_OR_RETURN(const c10::Device device, ChooseDevice(subject));
  if (options.plan) {
    LOWTIDE_RETURN_IF_ERROR(CheckPlanFits(*options.plan, subject, device));
    options.strategy = options.plan->strategy;
  }
  LOWTIDE_ASSIGN_OR_RETURN(
      std::shared_ptr<SwapTier> tier,
      SwapTier::Create(device, options.host_limit_bytes.value_or(DefaultHostLimitBytes()),
                       options.swap_dir));
  return std::make_unique<RunGovernor>(std::move(subject), std::move(options), device,
                                       std::move(tier));
}

}  // namespace lowtide::core
