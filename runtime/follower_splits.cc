// Follower: ops that are too large to run whole.

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "runtime/follower.h"
#include "runtime/follower_state.h"
#include "runtime/memory/device.h"
#include "runtime/split/loss.h"
#include "runtime/split/rows.h"

namespace lowtide::core {

// To a plan, the program has the tensor for as long as this does.
class Follower::Logits final : public Snapshot {
 public:
  Logits(Follower& follower, std::unique_ptr<Save> save)
      : follower_(follower), save_(std::move(save)) {}
  ~Logits() override { follower_.Discard(std::move(save_)); }

  at::Tensor Read() override {
    const Session session(follower_);
    follower_.lineage_.Intact(*save_->pinned);
    c10::Storage storage = follower_.lineage_.Obtain(save_->pinned);
    if (!storage.is_alias_of(save_->kept.storage())) {
      save_->kept = save_->view.Over(std::move(storage));
      save_->pinned->recording = 0;  // In a profile, it ended when it was overwritten.
      Order(follower_.lineage_.compute(), CurrentStream(follower_.device_));
    }
    return save_->kept;
  }

  at::Tensor Donate() override {
    const Session session(follower_);
    Read();
    Tracked& value = *save_->pinned;
    const at::Tensor& kept = save_->kept;
    constexpr size_t kOwnReferences = 2;  // This one's, and the lineage's.
    if (kept.storage().use_count() > kOwnReferences || kept.nbytes() != value.storage_bytes ||
        value.readers > 1 || value.planned || !value.saves.empty() ||
        value.buffer->streams.size() > 1) {
      return {};
    }
    follower_.lineage_.Unpin(*std::exchange(save_->pinned, nullptr));
    return std::move(save_->kept);
  }

 private:
  Follower& follower_;
  std::unique_ptr<Save> save_;
};

class Follower::Losses final : public LossKeeper {
 public:
  bool Splits(const at::Tensor& logits) override {
    Follower* follower = Engaged();
    if (follower == nullptr || logits.device() != follower->device_ || !follower->Leads()) {
      return false;
    }
    const Session session(*follower);
    const auto bytes = static_cast<int64_t>(logits.nbytes());
    Step* step = follower->step_.get();
    if (follower->pager_.frozen()) return false;
    if (step == nullptr) return kWholeLossTensors * bytes > follower->regime_.limit_bytes;
    const StepOptions& options = step->options;
    if (options.phases_only || kWholeLossTensors * bytes <= options.most_loss_bytes) return false;
    if (options.keeps_to_plan && options.policy->cursor().NextNeedBytes() >= bytes / 2)
      return false;
    follower->split_logits_bytes_ = std::min(follower->split_logits_bytes_, bytes);
    return step->stats.split_loss = true;
  }

  std::unique_ptr<Snapshot> TakeSnapshot(const at::Tensor& logits) override {
    Follower* follower = Engaged();
    if (follower == nullptr) return nullptr;
    const Session session(*follower);
    const TrackedPtr value = follower->Resolve(logits, follower->Meet(logits, /*weight=*/false));
    if (value->weight || !follower->lineage_.Pin(*value)) return nullptr;
    auto save = std::make_unique<Save>();
    save->position = follower->saves_.insert(follower->saves_.end(), save.get());
    save->pinned = value;
    save->view = View(logits);
    save->kept = save->view.Over(logits.storage());
    return std::make_unique<Logits>(*follower, std::move(save));
  }

 private:
  static constexpr int64_t kWholeLossTensors = 3;
};

void Follower::WatchLosses() {
  static std::once_flag once;
  std::call_once(once, [] { InstallLossKeeper(*new Losses); });
}

// What did not fit the device is better left where it is than what all rows need.
void Follower::MakeWayForRows(const Call& call, Operands& operands) const {
  int64_t bytes = 0;
  for (const Operand& operand : operands.list) bytes += operand.buffer ? operand.buffer->bytes : 0;
  if (bytes <= allocator_.limit_bytes()) return;
  const std::optional<RowSplit> split = RowSplit::Of(call);
  for (Operand& operand : operands.list) {
    operand.wanted = operand.wanted && !(split && split->Cuts(*operand.storage));
  }
}

bool Follower::RunByRows(const Call& call, const Operands& operands) {
  std::optional<RowSplit> split = RowSplit::Of(call);
  if (!split || !operands.all_plain) return false;
  int64_t bytes = 0;
  bool cuts = false;
  for (const Operand& operand : operands.list) {
    bytes += static_cast<int64_t>(operand.tensor->nbytes());
    cuts |= operand.at_home && split->Cuts(*operand.storage);
  }
  const auto trial = [&](absl::FunctionRef<void()> run) {
    constexpr int64_t kTrialCopies = 3;  // Of the operands, and as a guess for the results.
    const HostHeap::Usage host = pager_.heap().usage();
    if (host.used_bytes + kTrialCopies * bytes > host.limit_bytes) return;
    // It is no part of the op's time or memory.
    const std::scoped_lock lock(lock_);
    const Interruption interruption(observer());
    const absl::Cleanup measure = [&, measured = measures_op_.exchange(false)] {
      measures_op_ = measured;
    };
    run();
  };
  if (!cuts || !split->Holds(trial)) return false;
  split->Run();
  return true;
}

}  // namespace lowtide::core
