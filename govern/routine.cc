#include "govern/routine.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "planner/planner.h"
#include "report/shortfall.h"
#include "runtime/memory/device.h"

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

// A loss that takes half of the budget is faster by rows than all else is without that room.
constexpr int64_t kLossShare = 2;

// Of a search whose plan is only asked for its time.
constexpr double kEstimateEffort = 0.25;

BudgetSpec BudgetOf(const LimitOptions& options) {
  if (options.budget) return *options.budget;
  return {.form = BudgetSpec::Form::kBytes, .bytes = options.plan->budget_bytes};
}

}  // namespace

Routine::Routine(Subject subject, LimitOptions options, c10::Device device)
    : subject_(std::move(subject)),
      options_(std::move(options)),
      follower_(Follower::For(device)),
      host_(std::make_shared<HostOptions>(
          HostOptions{options_.strategy == Strategy::kRecompute ? 0 : options_.host_limit_bytes,
                      options_.swap_dir})),
      capacity_bytes_(CapacityBytes(device)),
      ceiling_(Backend::For(device)) {
  if (!options_.plan) return;
  Adopt(options_.plan);
  unplanned_peak_bytes_ = options_.plan->unplanned_peak_bytes;
  measured_start_bytes_ = options_.plan->start_bytes;
  measurements_ = kFirstMeasurements;
}

void Routine::Share(const LimitOptions& other) { shared_.push_back(BudgetOf(other)); }

// A percentage is 0 until a step has been measured.
int64_t Routine::BudgetBytes() const {
  int64_t bytes = BudgetOf(options_).Resolve(unplanned_peak_bytes_, capacity_bytes_);
  for (const auto* budgets : {&shared_, &shared_before_}) {
    for (const BudgetSpec& budget : *budgets) {
      bytes = std::min(bytes, budget.Resolve(unplanned_peak_bytes_, capacity_bytes_));
    }
  }
  return bytes;
}

// What plans are made for: less than the budget if the allocator cannot hold that much.
int64_t Routine::AimBytes() const { return std::min(BudgetBytes(), ceiling_.bytes()); }

int64_t Routine::LimitBytes() const {
  const int64_t aim_bytes = AimBytes();
  if (aim_bytes == 0) return kNoLimit;
  if (!plan_ || plan_ == options_.plan || plan_->peak_bytes <= aim_bytes) return aim_bytes;
  if (plan_->peak_bytes <= BudgetBytes()) return plan_->peak_bytes;  // The ceiling is a guess.
  // What does not fit is served from the host. If that has no room either, and the last step bore
  // that out, evictions on demand must not fight the plan that comes closest.
  const bool held = trained_ && trained_->peak_bytes <= aim_bytes;
  if (held || plan_->peak_bytes - aim_bytes <= follower_.host().limit_bytes) return aim_bytes;
  return plan_->peak_bytes + (device().is_cpu() ? 0 : kGpuJitterBytes);
}

Regime Routine::RegimeFor(Guide* guide) {
  ceiling_.Expect(BudgetBytes());
  if (!in_step_) Replan();
  limit_bytes_ = LimitBytes();
  return {.limit_bytes = limit_bytes_, .host = host_, .guide = guide};
}

bool Routine::ShouldMeasure() const {
  if (!options_.replan) return false;
  const double growth = static_cast<double>(start_bytes_ - measured_start_bytes_);
  return measurements_ < kFirstMeasurements || (outgrown_ && steps_ >= next_remeasure_step_) ||
         growth > kClearlyFuller * static_cast<double>(std::max(AimBytes(), start_bytes_)) ||
         (measured_size_ > 0 &&
          static_cast<double>(size_) > kClearlyLarger * static_cast<double>(measured_size_));
}

Observer* Routine::observer() const {
  return recorder_ ? static_cast<Observer*>(recorder_.get()) : timer_.get();
}

void Routine::BeginStep(int64_t size) {
  size_ = size;
  follower_.WithMemory([&](Allocator& allocator, Pager& pager) {
    start_bytes_ = allocator.LiveBytes() + pager.away_bytes();
  });
  if (ShouldMeasure()) recorder_ = std::make_unique<Recorder>(subject_, device());
  if (!recorder_ && ++steps_on_profile_ == kCalibrationStep && !device().is_cpu()) {
    timer_ = std::make_unique<PhaseTimer>(device());
  }
  ceiling_.BeginStep();
  const int64_t aim_bytes = AimBytes();
  follower_.BeginStep(
      {.policy = policy_,
       .prefer = options_.strategy == Strategy::kSwap ? Method::kSwap : Method::kRecompute,
       .may_recompute = options_.strategy != Strategy::kSwap,
       .evicts_all_saved = aim_bytes == 0,
       .most_loss_bytes = (aim_bytes > 0 ? aim_bytes : kNoLimit) / kLossShare,
       .keeps_to_plan = plan_ && plan_ == options_.plan,
       .observer = observer()});
  in_step_ = true;
  // These run the program's code, which Ctrl-C may interrupt.
  absl::Cleanup give_up = [&] {
    follower_.EndStep();
    recorder_ = nullptr;
    timer_ = nullptr;
    in_step_ = false;
  };
  if (subject_.before_step) subject_.before_step(measuring());
  if (subject_.partitioner) subject_.partitioner->BeginStep(aim_bytes, start_bytes_, measuring());
  if (steps_ == 0 || recorder_) Declare(subject_);
  std::move(give_up).Cancel();
  ++steps_;
}

bool Routine::GoesOn() const {
  const std::optional<StepStats> step = follower_.stats();
  return step && rhythm_.GoesOn(*step);
}

void Routine::BeginPass() {
  const std::vector<OpId> starts = plan_ && plan_->passes ? *plan_->passes : std::vector{OpId(0)};
  const Rhythm::Pass pass =
      rhythm_.BeginPass(follower_.stats().value_or(StepStats()), static_cast<int>(starts.size()));
  const bool jumps = pass.planned && !starts.empty();
  if (recorder_) recorder_->Resume();
  follower_.Resume(jumps ? std::optional(starts[*pass.planned]) : std::nullopt,
                   pass.profiled ? observer() : nullptr);
}

absl::Status Routine::EndStep() {
  if (recorder_) follower_.Resume(std::nullopt, recorder_.get());
  last_step_ = follower_.EndStep();
  in_step_ = false;
  if (last_step_.passes > 0) trained_ = last_step_;
  std::unique_ptr<Recorder> recorder = std::move(recorder_);
  const std::unique_ptr<PhaseTimer> timer = std::move(timer_);
  const absl::Cleanup forget = [&] { shared_before_ = std::exchange(shared_, {}); };
  const bool changed = rhythm_.EndStep(last_step_);
  // The step that shows how many passes there are has only the last of them.
  const bool partial = changed && last_step_.passes < rhythm_.passes();

  if (timer) Calibrate(*timer);
  if (!partial || !profile_) Learn(std::move(recorder));
  if (partial && profile_) measurements_ = std::min(measurements_, kFirstMeasurements - 1);
  ceiling_.EndStep(last_step_, [&](int64_t bytes) { return SecondsAt(bytes); });
  if (subject_.after_step) subject_.after_step();
  return Judge();
}

void Routine::Learn(std::unique_ptr<Recorder> recorder) {
  Partitioner* const partitioner = subject_.partitioner.get();
  if (!recorder) {
    // New kernels need room once, to be tuned. A plan that pages finds its buffers in its first
    // step.
    const bool settled = (partitioner == nullptr || !partitioner->Compiled()) &&
                         (steps_on_profile_ > kCalibrationStep || !policy_ || !policy_->pages());
    const bool fits = !plan_ || plan_ == options_.plan || plan_->peak_bytes <= limit_bytes_;
    outgrown_ |= (settled && fits && last_step_.unplanned_evictions > 0) ||
                 last_step_.peak_bytes > limit_bytes_;
    return;
  }
  if (last_step_.passes == 0 || recorder->overflowed()) return;
  Profile finished = recorder->Finish();
  // A host that is full has no room to time the link with.
  if (profile_ && finished.device.link.in_bytes_per_second == 0) {
    finished.device.link = profile_->device.link;
  }
  auto measured = std::make_shared<const Profile>(std::move(finished));
  // Steps that never settle, as with a mixture of experts, are measured ever more rarely.
  if (std::exchange(outgrown_, false)) next_remeasure_step_ = 2 * steps_;
  // A percentage's first step has shown what the loss takes whole, but had no optimizer state.
  if (last_step_.split_loss && measurements_ == 1) {
    unplanned_peak_bytes_ += std::max<int64_t>(start_bytes_ - measured_start_bytes_, 0);
  }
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
    lasting_ = recorder->lasting();
    planned_for_.reset();
    steps_on_profile_ = 0;
    profile_peak_bytes_ = peak_bytes;
    if (partitioner != nullptr) Repartition(*partitioner);
  }
}

void Routine::Repartition(Partitioner& partitioner) {
  partitions_ = partitioner.Partitions();
  if (partitioner.Compiled()) measurements_ = std::min(measurements_, kFirstMeasurements - 1);
  if (!partitioner.Revise(*profile_, PlanningOptions())) return;
  measurements_ = 0;
  profile_ = nullptr;
  plan_ = nullptr;
  policy_ = nullptr;
}

// A plan made for a host that seems slower than it is takes reruns to be free.
void Routine::Calibrate(const PhaseTimer& timer) {
  if (!profile_ || last_step_.passes == 0 || last_step_.unmatched_ops > 0) return;
  Profile calibrated = *profile_;
  if (!timer.Calibrate(calibrated.graph)) return;
  profile_ = std::make_shared<const Profile>(std::move(calibrated));
  planned_for_.reset();
}

PlanOptions Routine::PlanningOptions() const {
  const HostHeap::Usage host = follower_.host();
  return {.budget_bytes = std::max<int64_t>(AimBytes(), 1),
          .strategy = options_.strategy,
          .host_limit_bytes = host.failure.ok() ? std::nullopt : std::optional(host.limit_bytes),
          .settle = true};
}

std::optional<double> Routine::SecondsAt(int64_t bytes) const {
  if (!profile_) return std::nullopt;
  if (plan_ && plan_->peak_bytes <= bytes + kGpuJitterBytes) return plan_->step_seconds;
  PlanOptions options = PlanningOptions();
  options.budget_bytes = bytes;
  options.settle = false;
  options.effort = kEstimateEffort;
  const absl::StatusOr<Plan> plan = MakePlan(*profile_, options);
  return plan.ok() ? std::optional(plan->step_seconds) : std::nullopt;
}

void Routine::Replan() {
  if (!profile_) return;
  const PlanOptions options = PlanningOptions();
  const std::pair limits(options.budget_bytes, options.host_limit_bytes.value_or(kNoLimit));
  if (std::exchange(planned_for_, limits) == limits) return;
  absl::StatusOr<Plan> made = MakePlan(*profile_, options);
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

std::shared_ptr<const Plan> Routine::plan() {
  if (!in_step_) Replan();
  return plan_;
}

void Routine::Adopt(std::shared_ptr<const Plan> plan) {
  policy_ = follower_.MakePolicy(plan);
  for (const auto& [id, buffer] : lasting_) policy_->BindLasting(id, buffer.lock());
  plan_ = std::move(plan);
}

absl::Status Routine::Judge() {
  const int64_t budget_bytes = BudgetBytes();
  const bool over = last_step_.peak_bytes > budget_bytes;
  if (budget_bytes == 0 || (!over && last_step_.spilled_bytes == 0)) return absl::OkStatus();
  if (!options_.strict && (warned_ || !options_.warn)) return absl::OkStatus();
  Replan();
  const bool unreachable = profile_ && plan_ && plan_->peak_bytes > budget_bytes;
  // The step that showed what a percentage comes to could not be held to it.
  if (!unreachable && (!over || limit_bytes_ == kNoLimit)) return absl::OkStatus();

  std::string message = over ? absl::StrCat("A step peaked at ", FormatBytes(last_step_.peak_bytes),
                                            ", ", FormatBytes(last_step_.peak_bytes - budget_bytes),
                                            " over the budget of ", FormatBytes(budget_bytes), ". ")
                             : "Some ops ran on the host's memory, which is slow. ";
  if (!last_step_.slowest_op.empty()) {
    absl::StrAppend(&message, "The largest that ran there whole was ", last_step_.slowest_op, ". ");
  }
  if (const absl::Status failure = follower_.host().failure; !failure.ok()) {
    absl::StrAppend(&message, failure.message(), " ");
  }
  if (unreachable) {
    Plan lowest = *plan_;
    if (!lowest.pages.value_or(false)) {
      // A first step has no plan, and the next starts with the state that this one has made.
      const Graph& graph = profile_->graph;
      const int64_t growth = graph.ops.back().end_bytes - graph.ops.front().start_bytes;
      lowest.peak_bytes = std::max(lowest.peak_bytes, over ? last_step_.peak_bytes : 0) +
                          std::max<int64_t>(growth, 0);
    }
    absl::StrAppend(&message, ExplainShortfall(*profile_, lowest, PlanningOptions()));
  } else {
    absl::StrAppend(&message, "No plan covered that step, and all that could be evicted was. If ",
                    "it happens again, raise the budget or the host limit.");
  }
  if (options_.strict) return absl::ResourceExhaustedError(message);
  warned_ = true;
  options_.warn(message);
  return absl::OkStatus();
}

}  // namespace lowtide::core
