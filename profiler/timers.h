// Clocks for ops, phases and copies. On a GPU they read events, and never stop the device.

#ifndef LOWTIDE_PROFILER_TIMERS_H_
#define LOWTIDE_PROFILER_TIMERS_H_

#include <c10/core/Event.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "graph/profile.h"
#include "runtime/memory/backend.h"
#include "runtime/observer.h"

namespace lowtide::core {

// A point in the device's work.
class Stamp {
 public:
  explicit Stamp(c10::Device device);

  bool Reached() const { return !event_ || event_->query(); }
  // Waits until `later` is reached.
  double SecondsUntil(const Stamp& later) const;
  // From the making of one stamp to that of the other.
  double HostSecondsUntil(const Stamp& later) const;

 private:
  std::chrono::steady_clock::time_point host_time_;
  std::optional<c10::Event> event_;
};

// Times the ops of one step, on the host and on the device, leaving out Lowtide's own time.
class OpTimer : public Observer {
 public:
  explicit OpTimer(c10::Device device);

  void OnEnter() override;
  void OnLeave() override;
  void BeforeKernel(const Call& call) override;
  void AfterKernel() override;
  void OnInterrupted() override;
  void OnResumed() override;
  void AfterOp(const SeenOp& op) override;

  // Gives the graph's ops their times, unless the step ran other ops than those.
  void Fill(Graph& graph);

 private:
  struct Bracket {
    Stamp start;
    Stamp stop;
  };

  using Brackets = absl::InlinedVector<Bracket, 1>;  // More than one if it was interrupted.

  void Start(double idle_work_seconds);
  void ReadOldest();
  double BracketSeconds();

  c10::Device device_;
  Backend& backend_;
  std::optional<std::chrono::steady_clock::time_point> resumed_;
  double pending_host_seconds_ = 0;
  std::optional<Stamp> start_;
  Brackets running_;
  std::deque<Brackets> in_flight_;
  std::vector<uint64_t> signatures_;
  std::vector<double> host_seconds_;
  std::vector<double> device_seconds_;
};

// Times the phases of one step.
class PhaseTimer final : public Observer {
 public:
  explicit PhaseTimer(c10::Device device) : device_(device) {}

  bool watches_ops() const override { return false; }
  void OnPhase(Phase phase) override { marks_.emplace_back(phase, Stamp(device_)); }
  void OnStepEnd(Pager& /*pager*/) override { OnPhase(Phase::kOptimizer); }

  StepTime Finish() const;

  // Measuring each op slows the host between them, by up to half. This scales the graph's host
  // times down to what each phase took to launch in this step, and says if any was far off.
  bool Calibrate(Graph& graph) const;

 private:
  using ByPhase = std::array<double, 4>;
  ByPhase Sum(double (Stamp::*until)(const Stamp&) const) const;

  c10::Device device_;
  std::vector<std::pair<Phase, Stamp>> marks_;
};

// One copy to the host and one back.
inline constexpr int64_t kLeastProbeBytes = 4096;

struct Trip {
  double out_seconds = 0;
  double in_seconds = 0;
};

// These need the device's follower to be engaged.

// None if the host has no room for `bytes`. Allocates that much on the device.
std::optional<Trip> TimeTrip(c10::Device device, int64_t bytes);

// From trips of one byte and of `bytes`. All zero if the host has no room.
HostLink TimeLink(c10::Device device, int64_t bytes);

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_TIMERS_H_
