// Turns what the runtime sees of one step into a Profile.

#ifndef LOWTIDE_PROFILER_RECORDER_H_
#define LOWTIDE_PROFILER_RECORDER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/profile.h"
#include "profiler/subject.h"
#include "profiler/timers.h"
#include "runtime/observer.h"

namespace lowtide::core {

class Recorder : public Observer {
 public:
  // A program that runs this many ops without ending its step is no longer recorded.
  static constexpr int64_t kMostOps = 1'000'000;

  Recorder(const Subject& subject, c10::Device device);
  ~Recorder() override;

  // After the step. The link is timed with a buffer of at most `room_bytes`.
  Profile Finish(SwapTier& tier, int64_t room_bytes);
  bool overflowed() const { return std::ssize(graph_.ops) >= kMostOps; }

  void OnPhase(Phase phase) override { phase_ = phase; }
  void OnEnter() override { timer_.OnEnter(); }
  void OnLeave() override { timer_.OnLeave(); }
  void BeforeOp(const Call& call) override;
  void OnInput(const TrackedPtr& value, const at::TensorBase& tensor) override;
  void BeforeKernel(const Call& call) override;
  void AfterKernel() override;
  void AfterOp(const SeenOp& seen) override;
  void OnAdopted(int64_t bytes) override;
  void OnSaved(const TrackedPtr& value) override;
  void OnUnpacked(const TrackedPtr& value) override;
  void OnUnsaved(const Tracked& value) override;
  void OnSpoiled(const TrackedPtr& value, bool was_read) override;

 private:
  struct Watch {
    std::weak_ptr<Tracked> value;
    bool in_program = false;
  };
  struct Ready {
    ValueId parameter;
    ValueId gradient;
    int64_t bytes = 0;
    OpId op;
  };

  ValueId IdOf(const Tracked& value) const;
  ValueId IdOf(const at::TensorBase& tensor) const;
  ValueId AddValue(const TrackedPtr& value, const at::TensorBase& tensor, Kind kind);
  void AddOutput(const SeenOp::Output& output);
  void WatchProgram(ValueId id);
  void PollProgram();
  void WatchGradient(const at::TensorBase& leaf, ValueId parameter);
  void Locate(Op& op);
  void Label(ValueId id, Kind kind, const std::string& name);
  void LabelAll();

  const Subject& subject_;
  c10::Device device_;
  int64_t serial_;
  Graph graph_;
  OpTimer timer_;
  Phase phase_ = Phase::kForward;
  Op pending_;

  std::vector<Watch> watches_;  // By value.
  std::vector<ValueId> in_program_;
  absl::flat_hash_map<const void*, ValueId> latest_;  // By storage.
  std::map<uint64_t, OpId> forward_ops_;              // By autograd's sequence number.
  std::vector<std::pair<OpId, int64_t>> adoptions_;

  absl::flat_hash_map<const void*, std::function<void()>> unhooks_;  // By parameter.
  std::vector<Ready> ready_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_RECORDER_H_
