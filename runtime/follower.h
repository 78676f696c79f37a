// Follows a running program on one device. The program's own code runs throughout, with PyTorch's
// own autograd, and this calls the parts in turn:
//
//   allocate ──► Allocator ──► a victim ──► Pager moves it, or Lineage drops it
//   op ──► Policy acts ──► operands are borrowed ──► the kernel ──► they are given back

#ifndef LOWTIDE_RUNTIME_FOLLOWER_H_
#define LOWTIDE_RUNTIME_FOLLOWER_H_

#include <ATen/core/TensorBase.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "graph/graph.h"
#include "runtime/hooks/autograd.h"
#include "runtime/hooks/dispatcher.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/lock.h"
#include "runtime/memory/pager.h"
#include "runtime/observer.h"
#include "runtime/policy.h"
#include "runtime/rerun/lineage.h"
#include "runtime/step_stats.h"

namespace lowtide::core {

struct HostOptions {
  std::optional<int64_t> limit_bytes = std::nullopt;  // By default, what the host can spare.
  std::string swap_dir = {};
};

// Finds the steps of a program that does not mark them. It is called outside the runtime's lock.
class Guide {
 public:
  virtual ~Guide() = default;
  // An op is about to build a graph: the first, or the first since backward or since the last graph
  // was given up. `size` is that of its inputs, less the weights.
  virtual void BeforePass(int64_t size) = 0;
  // An op is about to use another device.
  virtual void OnOtherDevice(c10::Device device, bool builds_graph) = 0;
};

// What holds from step to step, and between them.
struct Regime {
  int64_t limit_bytes = kNoLimit;
  std::shared_ptr<const HostOptions> host;
  Guide* guide = nullptr;
};

struct StepOptions {
  std::shared_ptr<Policy> policy = nullptr;
  Method prefer = Method::kRecompute;  // On demand, where both would do.
  bool may_recompute = true;
  bool evicts_all_saved = false;       // Whatever the limit.
  int64_t most_loss_bytes = kNoLimit;  // A loss that would take more runs by rows,
  bool keeps_to_plan = false;    // unless the plan has it whole, and there will be no other plan.
  Observer* observer = nullptr;  // It must outlive the step.
  bool phases_only = false;      // Only tell the observer of phases.
};

class Follower final : private Interceptor, private Front, private Allocator::Owner {
 public:
  // One for each device, for the life of the process: saved tensors outlive steps and budgets.
  static Follower& For(c10::Device device);
  // The one that is engaged, if any. A process follows one device at a time.
  static Follower* Engaged();

  // Steps are those of the thread that called this last, with the backward passes of any. The ops
  // of others are only kept safe.
  static void Lead();
  absl::Status Engage(Regime regime);
  // It goes on watching ops for as long as anything is off the device.
  void Disengage();
  // Brings back what the program has off the device, as far as there is room under that.
  void RecallAll(int64_t most_bytes = kNoLimit);

  // These need it to be engaged.
  void BeginStep(StepOptions options);
  // Of a step with several passes: takes up the plan at that op, and watches with that observer.
  void Resume(std::optional<OpId> op, Observer* observer);
  StepStats EndStep();
  // The model's tensors are known before any op meets them. Its weights are trusted as sources.
  void Declare(const at::TensorBase& tensor, Kind kind);

  // Another thread may end the step at any moment, and these then do nothing.
  void MarkPhase(Phase phase);
  std::optional<StepStats> stats();
  // Whether the running pass has had its backward, or has been given up.
  bool pass_over() const { return pass_over_; }
  // For code that knows of a pass before its first op.
  void BeginPass(int64_t size);

  // A custom function of Python's is about to start on this thread.
  static void BeginPythonFunction();
  // Whether Python knows more of the tensor than its data. The Python module sets it as it loads.
  static bool (*has_attributes)(const at::Tensor& tensor);

  std::shared_ptr<Policy> MakePolicy(std::shared_ptr<const Plan> plan);
  // For the length of `use`, nothing else runs, and allocations may evict anything.
  void WithMemory(absl::FunctionRef<void(Allocator&, Pager&)> use);
  // Whether this thread is inside the runtime.
  bool busy() const { return lock_.mine(); }
  HostHeap::Usage host() { return pager_.heap().usage(); }
  int64_t limit_bytes() const { return allocator_.limit_bytes(); }
  c10::Device device() const { return device_; }

 private:
  class Logits;
  class Losses;
  class Session;
  class SavedTensor;
  class Saves;
  struct Save;
  struct Step;
  struct PendingOp;

  explicit Follower(c10::Device device);
  ~Follower() override;

  // Steps and memory, in follower.cc.
  c10::DataPtr Allocate(int64_t bytes) override;
  bool FreeSpilled(void* address) override { return pager_.FreeSpilled(address); }
  void RecordStream(const void* address, c10::Stream stream) override;
  void OnPrivatePool(bool in_use) override;
  bool Reclaim(int64_t bytes) override;
  void Compact(int64_t bytes) override;
  c10::DataPtr Spill(int64_t bytes) override;
  std::string DescribeShortage() override;
  int Evict(int64_t bytes, bool urgent);
  int64_t PlainBytes();
  void SetPhase(Phase phase);
  void StartPass();
  void RetireIfDone();
  bool Leads() const;
  Observer& observer();
  static void WatchForks();

  // Ops, in follower_ops.cc.
  void OnCall(const Call& call) override;
  void OnDraw(c10::DeviceType type, absl::FunctionRef<void()> draw) override;
  void Follow(const Call& call, Operands& operands);
  void Prepare(const Call& call, PendingOp& op);
  void Consult(const Call& call, PendingOp& op);
  BufferPtr Meet(const at::TensorBase& tensor, bool weight);
  void Count(const c10::Storage& storage);
  TrackedPtr Resolve(const at::TensorBase& tensor, const BufferPtr& buffer);
  TrackedPtr FindSource(const at::Tensor& tensor) const;
  void RecordRecipe(const Call& call, PendingOp& op);
  void OverwriteOperands(const Call& call, PendingOp& op);
  void PrepareMatmuls();
  void RunKernel(const Call& call, PendingOp& op);
  void GiveBack(PendingOp& op);
  void TakeResults(const Call& call, PendingOp& op);
  void TakeShortcut(const Call& call, PendingOp& op);
  void Finish(const Call& call, PendingOp& op);
  void UnpinAll();

  // Ops that the plan has no use for, in follower_skim.cc.
  using Loans = absl::InlinedVector<BufferPtr, 4>;
  bool Skim(const UnboxedCall& call, absl::FunctionRef<void()> kernel) override;
  bool BeginSkim(const UnboxedCall& call, Loans& loans);

  // Ops that are too large, in follower_splits.cc.
  static void WatchLosses();
  void MakeWayForRows(const Call& call, Operands& operands) const;
  bool RunByRows(const Call& call, const Operands& operands);

  // Saved tensors, in follower_saves.cc.
  static void WatchSaves();
  std::unique_ptr<RemovableHooks> OnSave();
  void BeforeSetData(const at::Tensor& tensor);
  std::unique_ptr<Save> Pack(const at::Tensor& tensor);
  bool SparesHooks();
  bool ClaimValue(Save& save, const at::Tensor& tensor);
  void StopSkimming();
  at::Tensor Unpack(Save& save);
  void Unsave(Save& save);
  void Discard(std::unique_ptr<Save> save);
  void DrainDiscarded();

  c10::Device device_;
  Backend& backend_;
  // Uncontended unless several threads use the device. The program's ops run outside it.
  Lock lock_;
  int session_depth_ = 0;
  Allocator allocator_;
  Pager pager_;
  Lineage lineage_;

  Regime regime_;
  std::atomic<bool> active_ = false;  // It is engaged, or has something off the device.
  std::atomic<Guide*> guide_ = nullptr;
  std::atomic<bool> pass_over_ = true;
  std::atomic<bool> splits_lists_ = true;
  std::shared_ptr<Step> step_;
  std::optional<Settings> lasting_settings_;  // As the last backward pass had them.
  int64_t last_step_clock_ = 0;
  int64_t split_logits_bytes_ = kNoLimit;  // The least, since the last step began.
  bool has_skimmed_saves_ = false;         // If not, an eviction on demand need not look for any.
  bool missed_hooks_ = false;  // Under this limit, room has been short in a step that spared them.
  int64_t recipes_ = 0;
  std::atomic<bool> measures_op_ = false;
  int64_t plain_peak_bytes_ = 0;  // Of that op.

  std::list<Save*> saves_;
  // Older graphs may live on for any time, so what the running pass has saved is counted apart.
  int64_t pass_ = 0;
  int64_t saves_of_pass_ = 0;
  // Python may collect a graph on any thread at any moment, even in the middle of a session.
  std::mutex discarded_mutex_;
  std::vector<std::unique_ptr<Save>> discarded_;
  std::atomic<bool> has_discarded_ = false;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_FOLLOWER_H_
