#include "profiler/timers.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "runtime/follower.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

using Clock = std::chrono::steady_clock;

// Further ahead of the device, launches start to block, which would pass for host time.
constexpr size_t kMostOpsAhead = 96;

// Events around an op time the host's gaps too, unless the device has work queued. So when fewer
// ops than this are ahead of it, it is given idle work for about as long as a few take to launch.
constexpr size_t kLeastOpsAhead = 3;
constexpr double kIdleWorkSeconds = 400e-6;
constexpr double kRegionIdleWorkSeconds = 4e-3;  // A compiled block launches dozens of kernels.

double Since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

Stamp::Stamp(c10::Device device) : host_time_(Clock::now()) {
  if (device.is_cpu()) return;
  // The flag for an event that keeps time; its name differs between releases.
  event_.emplace(device.type(), static_cast<c10::EventFlag>(1));
  event_->record(CurrentStream(device));
}

double Stamp::SecondsUntil(const Stamp& later) const {
  if (!event_ || !later.event_) return HostSecondsUntil(later);
  event_->synchronize();
  later.event_->synchronize();
  return std::max(event_->elapsedTime(*later.event_) / 1e3, 0.0);
}

double Stamp::HostSecondsUntil(const Stamp& later) const {
  return std::chrono::duration<double>(later.host_time_ - host_time_).count();
}

OpTimer::OpTimer(c10::Device device) : device_(device), backend_(Backend::For(device)) {}

void OpTimer::OnEnter() {
  if (resumed_) pending_host_seconds_ += Since(*std::exchange(resumed_, std::nullopt));
}

void OpTimer::OnLeave() { resumed_ = Clock::now(); }

void OpTimer::BeforeKernel(const Call& call) {
  OnEnter();
  running_.clear();
  while (in_flight_.size() > kMostOpsAhead) ReadOldest();
  Start(call.op.region != OpTraits::Region::kNone ? kRegionIdleWorkSeconds : kIdleWorkSeconds);
}

void OpTimer::Start(double idle_work_seconds) {
  if (in_flight_.size() < kLeastOpsAhead ||
      in_flight_[in_flight_.size() - kLeastOpsAhead].back().stop.Reached()) {
    backend_.Spin(idle_work_seconds);
  }
  start_.emplace(device_);
  if (!device_.is_cpu()) OnLeave();  // There, the call is the launch.
}

void OpTimer::AfterKernel() {
  OnEnter();
  if (start_) running_.push_back({*std::exchange(start_, std::nullopt), Stamp(device_)});
}

void OpTimer::OnInterrupted() { AfterKernel(); }

void OpTimer::OnResumed() { Start(kIdleWorkSeconds); }

void OpTimer::AfterOp(const SeenOp& op) {
  if (running_.empty()) return;
  signatures_.push_back(op.signature);
  host_seconds_.push_back(std::exchange(pending_host_seconds_, 0));
  in_flight_.push_back(std::exchange(running_, {}));
}

void OpTimer::ReadOldest() {
  double& seconds = device_seconds_.emplace_back();
  for (const Bracket& bracket : in_flight_.front())
    seconds += bracket.start.SecondsUntil(bracket.stop);
  in_flight_.pop_front();
}

// What the two events add to a kernel's time: tiny kernels timed one by one, less all in a row.
double OpTimer::BracketSeconds() {
  if (device_.is_cpu()) return 0;
  constexpr int kKernels = 64;
  constexpr double kTimeToQueueThem = 3e-3;
  backend_.Spin(kTimeToQueueThem);
  std::vector<Bracket> brackets;
  for (int kernel = 0; kernel < kKernels; ++kernel) {
    Stamp start(device_);
    backend_.Spin(0);
    brackets.push_back({std::move(start), Stamp(device_)});
  }
  for (int kernel = 0; kernel < kKernels; ++kernel) backend_.Spin(0);
  double seconds = -brackets.back().stop.SecondsUntil(Stamp(device_));
  for (const Bracket& bracket : brackets) seconds += bracket.start.SecondsUntil(bracket.stop);
  return std::max(seconds / kKernels, 0.0);
}

void OpTimer::Fill(Graph& graph) {
  if (!std::ranges::equal(signatures_, graph.ops, {}, {}, &Op::signature)) return;
  while (!in_flight_.empty()) ReadOldest();
  const double bracket_seconds = BracketSeconds();
  // Before the first op the measuring is set up, which takes milliseconds.
  if (host_seconds_.size() > 1) host_seconds_[0] = std::min(host_seconds_[0], host_seconds_[1]);
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    graph.ops[op].host_seconds = host_seconds_[op];
    graph.ops[op].device_seconds = std::max(device_seconds_[op] - bracket_seconds, 0.0);
  }
}

PhaseTimer::ByPhase PhaseTimer::Sum(double (Stamp::*until)(const Stamp&) const) const {
  ByPhase seconds{};
  for (size_t i = 0; i + 1 < marks_.size(); ++i) {
    seconds[static_cast<size_t>(marks_[i].first)] +=
        (marks_[i].second.*until)(marks_[i + 1].second);
  }
  return seconds;
}

bool PhaseTimer::Calibrate(Graph& graph) const {
  if (device_.is_cpu()) return false;  // There, the host's time is mostly the kernels'.
  constexpr double kFarOff = 0.9;
  const ByPhase launched = Sum(&Stamp::HostSecondsUntil);
  ByPhase measured{};
  for (const Op& op : graph.ops) measured[static_cast<size_t>(op.phase)] += op.host_seconds;
  bool far_off = false;
  for (Op& op : graph.ops) {
    const auto phase = static_cast<size_t>(op.phase);
    if (launched[phase] <= 0 || launched[phase] >= measured[phase]) continue;
    op.host_seconds *= launched[phase] / measured[phase];
    far_off = far_off || launched[phase] < kFarOff * measured[phase];
  }
  return far_off;
}

StepTime PhaseTimer::Finish() const {
  const ByPhase seconds = Sum(&Stamp::SecondsUntil);
  return {.forward_seconds = seconds[static_cast<size_t>(Phase::kForward)],
          .loss_seconds = seconds[static_cast<size_t>(Phase::kLoss)],
          .backward_seconds = seconds[static_cast<size_t>(Phase::kBackward)],
          .optimizer_seconds = seconds[static_cast<size_t>(Phase::kOptimizer)]};
}

std::optional<Trip> TimeTrip(c10::Device device, int64_t bytes) {
  std::optional<Trip> best;
  Follower::For(device).WithMemory([&](Allocator& allocator, Pager& pager) {
    // Even a budget that nothing fits needs some measure of the link.
    const Shortage shortage = bytes > kLeastProbeBytes ? Shortage::kRefuse : Shortage::kExceed;
    const c10::DataPtr block = allocator.Allocate(bytes, shortage);
    void* const home = block ? pager.heap().Take(bytes) : nullptr;
    if (home == nullptr) return;
    const absl::Cleanup give_back = [&] { pager.heap().Give(home, bytes); };
    if (device.is_cpu()) std::memset(block.get(), 0, bytes);
    const c10::Stream stream = CurrentStream(device);
    const auto copy = [&](Way way, void* to, const void* from) {
      const Stamp start(device);
      pager.link().Follow(way, {&stream, 1});
      pager.link().Await(pager.link().Copy(way, to, from, bytes), stream);
      return start.SecondsUntil(Stamp(device));
    };
    pager.link().Finish();
    // The first trip also touches the pages.
    for (int trip = 0; trip < 3; ++trip) {
      const Trip now{copy(Way::kOut, home, block.get()), copy(Way::kIn, block.get(), home)};
      if (!best) best = now;
      best = {std::min(best->out_seconds, now.out_seconds),
              std::min(best->in_seconds, now.in_seconds)};
    }
  });
  return best;
}

HostLink TimeLink(c10::Device device, int64_t bytes) {
  const std::optional<Trip> tiny = TimeTrip(device, 1);
  std::optional<Trip> large = tiny ? TimeTrip(device, bytes) : std::nullopt;
  while (tiny && !large && bytes > 1) large = TimeTrip(device, bytes /= 2);
  if (!tiny || !large) return {};
  const double latency = std::min(tiny->out_seconds, tiny->in_seconds);
  const auto rate = [&](double seconds) {
    constexpr double kClockTick = 1e-9;
    return static_cast<double>(bytes) / std::max({seconds - latency, seconds / 2, kClockTick});
  };
  return {.out_bytes_per_second = rate(large->out_seconds),
          .in_bytes_per_second = rate(large->in_seconds),
          .latency_seconds = latency};
}

}  // namespace lowtide::core
