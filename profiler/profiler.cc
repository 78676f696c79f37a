#include "profiler/profiler.h"

#include <algorithm>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "base/units.h"
#include "profiler/op_bench.h"
#include "profiler/recorder.h"
#include "profiler/timers.h"
#include "runtime/follower.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

void Follow(const std::function<void()>& step, const Subject& subject, Follower& follower,
            const StepOptions& options) {
  Synchronize(follower.device());
  follower.BeginStep(options);
  const absl::Cleanup end = [&] { follower.EndStep(); };
  if (!options.phases_only) Declare(subject);
  step();
}

// Lets the subject find out which models the step calls, before any phase has to be marked.
class Scout final : public Observer {
 public:
  explicit Scout(const Subject& subject) : subject_(subject) {}

  void BeforeOp(const Call& /*call*/) override {
    if (!subject_.complete && subject_.locate && CurrentBackwardPass() < 0) subject_.locate();
  }

 private:
  const Subject& subject_;
};

// Values of one size take the same time, so each size makes the trip once.
void TimeSwaps(c10::Device device, Graph& graph) {
  std::map<int64_t, double> seconds;
  for (Value& value : graph.values) {
    if (!value.saved) continue;
    const auto [entry, is_new] = seconds.try_emplace(value.bytes);
    if (is_new) {
      const Trip trip = TimeTrip(device, value.bytes).value_or(Trip());
      entry->second = trip.out_seconds + trip.in_seconds;
    }
    value.swap_seconds = entry->second;
  }
}

void KeepOnlyTimes(Graph& graph) {
  graph.values.clear();
  for (Op& op : graph.ops) {
    op.inputs.clear();
    op.outputs.clear();
    op.shortcut.reset();
    op.start_bytes = op.peak_bytes = op.end_bytes = 0;
  }
}

}  // namespace

absl::StatusOr<Profile> ProfileStep(const std::function<void()>& step, const Subject& subject,
                                    const ProfileOptions& options) {
  LOWTIDE_ASSIGN_OR_RETURN(const c10::Device device, ChooseDevice(subject));
  if (Follower::Engaged() != nullptr) {
    return absl::FailedPreconditionError(
        "Lowtide is already following a step, and follows one at a time. Profile outside it.");
  }
  const bool swaps = options.mode == ProfileMode::kSwap;
  const int64_t ceiling_bytes =
      options.ceiling_bytes.value_or(BudgetSpec().Resolve(0, CapacityBytes(device)));
  const Regime regime{.limit_bytes = ceiling_bytes,
                      .host = std::make_shared<HostOptions>(
                          HostOptions{options.host_limit_bytes, options.swap_dir})};
  Follower& follower = Follower::For(device);
  Follower::Lead();
  LOWTIDE_RETURN_IF_ERROR(follower.Engage(regime));
  const absl::Cleanup disengage = [&] {
    follower.Disengage();
    follower.RecallAll(ceiling_bytes);
  };

  int64_t done = 0;
  const int64_t total =
      options.warmup_steps + 2 + options.timed_steps + (options.op_bench != nullptr ? 1 : 0);
  const auto run = [&](Observer* observer, bool phases_only = false) {
    if (options.progress) options.progress(done++, total);
    Follow(step, subject, follower,
           {.prefer = swaps ? Method::kSwap : Method::kRecompute,
            .evicts_all_saved = swaps,
            .most_loss_bytes = ceiling_bytes,
            .observer = observer,
            .phases_only = phases_only});
  };
  Scout scout(subject);
  for (int i = 0; i < options.warmup_steps; ++i) run(i == 0 ? &scout : nullptr);

  Profile profile;
  {
    Recorder recorder(subject, device);
    run(&recorder);
    if (recorder.overflowed()) {
      return absl::InvalidArgumentError("The step has over a million ops. Profile a part of it.");
    }
    profile = recorder.Finish();
  }
  if (profile.graph.ops.empty()) {
    return absl::InvalidArgumentError("The step ran no op on " + device.str() +
                                      ". Check that its tensors are on that device.");
  }
  profile.mode = options.mode;
  if (swaps) TimeSwaps(device, profile.graph);
  if (options.link_probe_bytes > 0)
    profile.device.link = TimeLink(device, options.link_probe_bytes);

  if (!swaps && PeakBytes(profile) <= ceiling_bytes && options.timed_steps > 0) {
    follower.Disengage();  // So that the pager has no part in these steps.
    follower.RecallAll();
    LOWTIDE_RETURN_IF_ERROR(follower.Engage(regime));
    std::vector<PhaseTimer> timers;
    for (int i = 0; i < options.timed_steps; ++i) {
      run(&timers.emplace_back(device), /*phases_only=*/true);
    }
    // The ops are timed again with nothing else recorded, on a device that is as busy, and so as
    // hot, as in training.
    OpTimer timer(device);
    run(&timer);
    timer.Fill(profile.graph);
    for (const PhaseTimer& each : timers) profile.steps.push_back(each.Finish());
    std::ranges::sort(timers, {}, [](const auto& each) { return each.Finish().total_seconds(); });
    timers[timers.size() / 2].Calibrate(profile.graph);
  }
  if (options.op_bench != nullptr) {
    options.op_bench->Start(device);
    run(options.op_bench);
    options.op_bench->Fill(profile.graph);
  }
  if (options.mode == ProfileMode::kTime) KeepOnlyTimes(profile.graph);
  if (options.progress) options.progress(total, total);
  return profile;
}

}  // namespace lowtide::core
