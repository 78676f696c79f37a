// Follower: the short way for an op that a rehearsed plan has no use for. It does what the long one
// in follower_ops.cc would, and declines wherever that would do more.

#include <c10/core/GradMode.h>

#include "absl/cleanup/cleanup.h"
#include "runtime/follower.h"
#include "runtime/follower_state.h"
#include "runtime/memory/device.h"

namespace lowtide::core {

bool Follower::Skim(const UnboxedCall& call, absl::FunctionRef<void()> kernel) {
  if (call.device ? *call.device != device_ : call.tensors.empty()) return false;
  Loans loans;
  if (const std::scoped_lock lock(lock_); !BeginSkim(call, loans)) return false;
  const absl::Cleanup give_back = [&] {
    if (loans.empty()) return;
    const Session session(*this);
    for (const BufferPtr& buffer : loans) pager_.GiveBack(*buffer, /*wrote=*/false);
  };
  if (call.op.multiplies) PrepareMatmuls();
  kernel();
  return true;
}

bool Follower::BeginSkim(const UnboxedCall& call, Loans& loans) {
  if (!step_ || pager_.frozen() || !Leads()) return false;
  Step& step = *step_;
  if (!step.skimming() || step.op_running) return false;
  Policy& policy = *step.options.policy;
  if (policy.cursor().NextNeedBytes() >= step.least_wired_bytes) return false;
  const bool backward = CurrentBackwardPass() >= 0;
  if (backward ? step.phase != Phase::kBackward : !IsForward(step.phase) || pass_over_)
    return false;

  Signature signature = Signature::Of(call.op, backward);
  bool touches_device = call.device.has_value();
  for (const at::Tensor* tensor : call.tensors) {
    if (tensor->unsafeGetTensorImpl()->is_wrapped_number()) {
      signature.Add(*tensor);
      continue;
    }
    if (!IsPlain(*tensor) || tensor->device() != device_) return false;
    signature.Add(*tensor);
    touches_device = true;
    const c10::Storage& storage = tensor->storage();
    if (call.op.writes && lineage_.Lookup(storage)) return false;
    if (backend_.IsBlock(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks())) continue;
    BufferPtr buffer = pager_.Find(storage);
    if (!buffer || buffer->place != Place::kDevice || call.op.writes) return false;
    loans.push_back(std::move(buffer));
  }
  if (!touches_device || !policy.Skim(signature)) return false;

  step.CountOp(/*tracked=*/false, /*unwired=*/true);
  if (!c10::GradMode::is_enabled()) ungraded_node = LastNodeNumber();
  if (loans.empty()) return true;
  const Session session(*this);
  const c10::Stream stream = CurrentStream(device_);
  for (const BufferPtr& buffer : loans) {
    pager_.Borrow(*buffer);
    pager_.Present(*buffer, stream, /*writes=*/false, /*wanted=*/false);
  }
  return true;
}

}  // namespace lowtide::core
