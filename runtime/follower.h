// Follows a running step: tells the ledger what each op does, lets the plan act, and guards the
// budget. The user's own code runs throughout, with PyTorch's own autograd.

#ifndef LOWTIDE_RUNTIME_FOLLOWER_H_
#define LOWTIDE_RUNTIME_FOLLOWER_H_

#include <ATen/core/TensorBase.h>

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "graph/graph.h"
#include "runtime/auditor.h"
#include "runtime/headroom.h"
#include "runtime/interception.h"
#include "runtime/ledger.h"
#include "runtime/lock.h"
#include "runtime/observer.h"
#include "runtime/plan_cursor.h"
#include "runtime/plan_runner.h"
#include "runtime/step_stats.h"

namespace lowtide::core {

// What the pointers point to must outlive the step.
struct StepOptions {
  int64_t budget_bytes = std::numeric_limits<int64_t>::max();
  PlanCursor* plan = nullptr;
  SwapTier* tier = nullptr;            // Null if nothing may be swapped.
  Method prefer = Method::kRecompute;  // On demand, where both would do.
  bool may_recompute = true;
  Observer* observer = nullptr;
  Auditor* auditor = nullptr;
  bool audits = false;  // Otherwise the auditor is only asked what it found before.
  // Only tell the observer of phases: track nothing, evict nothing.
  bool phases_only = false;
  // Whether Declare names all weights. If not, whatever was there before the step may be one.
  bool weights_declared = false;
};

class Follower final : private Interceptor, private Ledger::Client {
 public:
  // One for each device, for the life of the process: saved tensors outlive steps and budgets.
  static Follower& For(c10::Device device);
  // The one with a step open, if any. A process follows one step at a time.
  static Follower* Open();

  absl::Status BeginStep(const StepOptions& options);
  StepStats EndStep();

  // These are for an open step. Another thread may end it at any moment, and they then do nothing.
  void Declare(const at::TensorBase& tensor, bool weight);
  void MarkPhase(Phase phase);
  void Tighten(int64_t budget_bytes);
  // Whether what autograd saves from now on is Lowtide's to evict. Returns what it was.
  bool SetOwning(bool owning);
  // Code that may run raw kernels is about to start: a custom autograd function.
  void Barrier();
  std::optional<StepStats> stats();

  c10::Device device() const { return device_; }

 private:
  class Session;
  class SavedTensor;
  struct Step;
  struct PendingOp;

  explicit Follower(c10::Device device);
  ~Follower() override;

  void OnCall(const Call& call) override;
  std::unique_ptr<torch::autograd::SavedVariableHooks> OnSave() override;
  void MakeRoom(int64_t bytes) override;
  void WithRetry(absl::FunctionRef<void()> allocate) override;
  void Audit(Tracked& value) override;
  void OnSpoiled(const TrackedPtr& value, bool was_read) override;

  bool TouchesDevice(const Call& call) const;
  void UpdatePhase(const Call& call);
  void SetPhase(Phase phase);
  TrackedPtr Resolve(const at::TensorBase& tensor);
  bool Records(const Call& call) const;
  void Prepare(const Call& call, PendingOp& op);
  void ReadArguments(const Call& call, PendingOp& op);
  TrackedPtr Find(const at::Tensor& tensor) const;
  void RecordRecipe(const Call& call, PendingOp& op);
  void NoteInputs(Recipe& recipe, uint64_t signature);
  void TakeShortcut(const Call& call, PendingOp& op);
  void OverwriteArguments(const Call& call, PendingOp& op, bool records);
  Need NeedOf(const Call& call, PendingOp& op);
  void RunKernel(const Call& call, PendingOp& op);
  void TrackResults(const Call& call, PendingOp& op);
  void Finish(const Call& call, PendingOp& op);

  static bool MaySkim(const StepOptions& options);
  bool Skim(const Call& call, PendingOp& op);
  bool SkimWrites(const Call& call, PendingOp& op);
  void StopSkimming();
  void Defer(Slot& slot, const at::Tensor& tensor);
  void Undefer(Slot& slot);
  void Claim(Slot& slot);

  void BeforeRegion(const Call& call);
  void PinSources(const Recipe& recipe);
  void UnpinAll();
  void ForgetDonated(const Call& call);

  int64_t LimitBytes() const;
  int64_t RoomBytes(Need need);
  void MakeRoom(Need need);
  int Evict(int64_t bytes, bool urgent);
  bool RecoverFromOutOfMemory(int attempt);
  int64_t TakeHighWater();

  std::unique_ptr<Slot> Pack(const at::Tensor& tensor);
  bool Save(Slot& slot, const at::Tensor& tensor);
  c10::Storage Unpack(Slot& slot);
  void Discard(std::unique_ptr<Slot> slot);
  void DrainDiscarded();

  Observer& observer();

  c10::Device device_;
  Backend& backend_;
  // Uncontended unless backward runs on several threads. Never held while the program's op runs.
  Lock mutex_;
  int session_depth_ = 0;
  Ledger ledger_;
  Headroom headroom_;
  std::unique_ptr<Step> step_;
  int64_t ops_seen_ = 0;
  int64_t saved_tensors_ = 0;

  // Python may collect a graph on any thread at any moment, even in the middle of a session.
  std::mutex discarded_mutex_;
  std::vector<std::unique_ptr<Slot>> discarded_;
  std::atomic<bool> has_discarded_ = false;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_FOLLOWER_H_
