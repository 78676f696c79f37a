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
#include "runtime/hooks/autograd.h"
#include "runtime/observer.h"

namespace lowtide::core {

class Recorder : public Observer {
 public:
  // A program that runs this many ops without ending its step is no longer recorded.
  static constexpr int64_t kMostOps = 1'000'000;

  Recorder(const Subject& subject, c10::Device device);

  // After the step, while the follower is still engaged. It times the link.
  Profile Finish();
  // The buffers of the values that are older than the step.
  using Lasting = std::vector<std::pair<ValueId, std::weak_ptr<Buffer>>>;
  const Lasting& lasting() const { return lasting_; }
  // The host has been elsewhere since the last op.
  void Resume() { timer_.OnLeave(); }
  bool overflowed() const { return std::ssize(graph_.ops) >= kMostOps; }

  std::string SourceOf(const BufferPtr& buffer) const override;
  void OnPhase(Phase phase) override;
  void OnStepEnd(Pager& pager) override;
  void OnEnter() override { timer_.OnEnter(); }
  void OnLeave() override { timer_.OnLeave(); }
  void BeforeOp(const Call& call) override;
  void OnInput(const TrackedPtr& value, const at::TensorBase& tensor) override;
  void BeforeKernel(const Call& call) override;
  void AfterKernel() override;
  void OnInterrupted() override { timer_.OnInterrupted(); }
  void OnResumed() override { timer_.OnResumed(); }
  void AfterOp(const SeenOp& seen) override;
  void OnAdopted(int64_t bytes) override;
  void OnSaved(const TrackedPtr& value) override;
  void OnUnpacked(const TrackedPtr& value) override;
  void OnUnsaved(const Tracked& value) override;
  void OnSpoiled(const TrackedPtr& value) override;

 private:
  struct Watch {
    std::weak_ptr<Tracked> value;
    bool in_program = false;
    bool read = false;  // By a recipe.
  };
  // One buffer, which in-place ops take from value to value.
  struct Chain {
    std::weak_ptr<Buffer> buffer;
    int trips = 0;
    bool exposed = false;
    bool fixed = false;  // Raw code uses it in forward or backward, or has it for good.
    std::vector<ValueId> values = {};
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
  void MarkLoss();
  void CheckLease(Chain& chain) const;
  DeviceInfo DescribeDevice() const;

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

  absl::flat_hash_map<const void*, std::unique_ptr<GradientWatch>>
      gradient_watches_;  // By parameter.
  std::vector<Ready> ready_;

  std::map<std::weak_ptr<Buffer>, Chain, std::owner_less<>> chains_;
  Lasting lasting_;
  std::vector<bool> in_model_;  // By op.
  bool pending_in_model_ = true;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_RECORDER_H_
