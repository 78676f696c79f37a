// Follower: what happens around each op. This is the hot path.

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "runtime/follower.h"
#include "runtime/follower_state.h"
#include "runtime/shortcuts.h"

namespace lowtide::core {
namespace {

// A CPU generator's state passes through a tensor of this size or less around a rerun.
constexpr int64_t kGeneratorStateBytes = 8192;

bool Covers(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

// Autocast's copy of a weight. Once an op has read it only autocast's cache has it, which no raw
// kernel can reach.
bool IsWeightCast(const Tracked& value) {
  return value.recipe && value.recipe->casts() && value.recipe->inputs.size() == 1 &&
         value.recipe->inputs[0]->weight;
}

}  // namespace

void Follower::OnCall(const Call& call) {
  if (call.wrapped && !Identify(call, /*backward=*/false).all_plain) {
    // The ops on the tensors inside a subclass go unseen.
    if (call.op.handle.schema().is_mutable()) Barrier();
    return call.Run();
  }
  if (!TouchesDevice(call)) return call.Run();
  PendingOp op;
  enum class Care : uint8_t { kNone, kSkim, kTrack } care = Care::kNone;
  {
    const Session session(*this);
    if (step_) UpdatePhase(call);
    if (!step_ && !ledger_.has_armed_values()) {
      if (Open() == nullptr) StopIntercepting();
    } else if (call.op.role == OpTraits::Role::kRestride) {
      // The version moves on, but the bytes stay.
      const at::Tensor& tensor = call.arguments()[0].toTensor();
      if (ledger_.Tracks(tensor)) Resolve(tensor)->version_counter = {};
    } else if (call.op.role != OpTraits::Role::kView && !(step_ && step_->options.phases_only)) {
      op.call.id = Identify(call, step_ && step_->phase == Phase::kBackward);
      op.all_plain = op.call.id.all_plain && !call.wrapped;
      op.other_stream = CurrentStream(device_) != ledger_.compute();
      op.observer = &observer();
      care = Skim(call, op) ? Care::kSkim : Care::kTrack;
      if (care == Care::kTrack) Prepare(call, op);
    }
  }
  if (care == Care::kNone) return call.Run();
  RunKernel(call, op);
  if (care == Care::kTrack) {
    const Session session(*this);
    Finish(call, op);
  } else if (call.op.region == OpTraits::Region::kBackward) {
    const Session session(*this);
    ForgetDonated(call);
  }
}

bool Follower::TouchesDevice(const Call& call) const {
  const c10::ArrayRef<c10::IValue> arguments = call.arguments();
  bool touches = false;
  bool has_tensors = false;
  for (const c10::IValue& argument : arguments) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      has_tensors = true;
      touches = touches || tensor.device() == device_;
    });
    if (touches) return true;
  }
  if (call.op.device_argument < 0) return false;
  const c10::IValue& device = arguments[call.op.device_argument];
  return device.isDevice() ? device.toDevice().type() == device_.type()
                           : device_.is_cpu() && !has_tensors;
}

void Follower::UpdatePhase(const Call& call) {
  if (CurrentBackwardPass() >= 0) return SetPhase(Phase::kBackward);
  if (IsForward(step_->phase)) return;
  // After backward, all is the optimizer's until an op builds a graph again.
  bool differentiable = false;
  if (c10::GradMode::is_enabled()) {
    for (const c10::IValue& argument : call.arguments()) {
      ForEachTensor(argument, [&](const at::Tensor& t) { differentiable |= t.requires_grad(); });
    }
  }
  SetPhase(differentiable ? Phase::kForward : Phase::kOptimizer);
}

TrackedPtr Follower::Resolve(const at::TensorBase& tensor) {
  TrackedPtr value = ledger_.Lookup(tensor);
  if (value) {
    value = ledger_.Refresh(std::move(value), tensor);
  } else {
    value = ledger_.Add(tensor);
    value->external = !step_ || step_->stats.skimmed_ops == 0;  // Or a skimmed op may have made it.
    if (const int64_t adopted = backend_.Adopt(tensor.storage())) observer().OnAdopted(adopted);
  }
  if (!value->held && !value->weight) value->weight = TrainedLeaf(tensor) != nullptr;
  observer().OnInput(value, tensor);
  return value;
}

// Custom autograd functions run with grad mode off, and may run raw kernels. The one around a
// compiled region runs nothing else.
bool Follower::Records(const Call& call) const {
  return step_ && IsForward(step_->phase) &&
         (c10::GradMode::is_enabled() || call.op.region == OpTraits::Region::kForward);
}

void Follower::Prepare(const Call& call, PendingOp& op) {
  const bool forward = step_ && IsForward(step_->phase);
  const bool records = Records(call);
  if (call.op.region != OpTraits::Region::kNone) BeforeRegion(call);
  if (forward && !records) ledger_.Barrier();
  if (forward) headroom_.BeforeForwardOp();
  op.observer->BeforeOp(call);
  ReadArguments(call, op);
  op.overwrites = !op.writes.empty();

  if (step_) {
    ++step_->stats.ops;
    if (step_->plan) {
      op.planned = step_->plan->BeforeOp(op.call.id.signature);
      if (!op.planned && step_->phase != Phase::kOptimizer) ++step_->stats.unmatched_ops;
    }
    if (records && op.needs_recipe && op.all_plain && !op.other_stream) RecordRecipe(call, op);
    const Need need = NeedOf(call, op);
    MakeRoom(need);
    if (call.op.convolves && !op.call.known_bytes && at::globalContext().benchmarkCuDNN()) {
      op.room_bytes = RoomBytes(need);
    }
  }
  OverwriteArguments(call, op, records);
  if (call.op.role == OpTraits::Role::kForeign || !op.all_plain) {
    for (const TrackedPtr& input : op.inputs) {
      if (input->InProgram()) ledger_.Spoil(input);
    }
  }
  TakeHighWater();
  op.start_bytes = backend_.AllocatedBytes();
}

void Follower::OverwriteArguments(const Call& call, PendingOp& op, bool records) {
  const bool copies = step_ && step_->phase != Phase::kOptimizer &&
                      (call.op.copies || call.op.role == OpTraits::Role::kForeign);
  for (const PendingOp::Write& write : op.writes) {
    if (!write.before) continue;
    // This is how sharded training brings back a weight whose storage it had taken away.
    const bool refills =
        copies && (!records || write.before->external || write.before->uninitialized);
    // If the first time went unseen, a recipe may be relying on bytes that are garbage now.
    if (refills && write.before->weight && step_->phase == Phase::kBackward) {
      write.before->lost = true;
    }
    TrackedPtr value = ledger_.Overwrite(write.before);
    value->refilled |= refills;
    value->place = -1;
    op.outputs.push_back({std::move(value), write.before, &write.tensor});
  }
}

void Follower::ReadArguments(const Call& call, PendingOp& op) {
  const c10::ArrayRef<c10::IValue> arguments = call.arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    const bool writes = call.op.Writes(index, arguments);
    const bool statistics = call.op.access[index] == OpTraits::Access::kStatistics;
    ForEachTensor(arguments[index], [&](const at::Tensor& tensor) {
      if (!IsPlain(tensor)) {
        // A conjugated view, say: it is not followed, but what it writes to is.
        if (!writes || !tensor.has_storage() || !ledger_.Lookup(tensor)) return;
      } else if (!ledger_.Tracks(tensor)) {
        if (writes) op.writes.push_back({tensor, nullptr});
        return;
      }
      TrackedPtr value = Resolve(tensor);
      value->other_stream |= op.other_stream;
      const bool fills = index == 0 && call.op.fills && Covers(tensor);
      // Whatever is read of it was put there unseen.
      if (value->uninitialized && !fills && !call.op.allocates) {
        ledger_.Spoil(value);
        value = ledger_.Lookup(tensor);
      }
      if (writes && !std::ranges::any_of(op.writes, [&](auto& w) { return w.before == value; })) {
        op.writes.push_back({tensor, value});
      }
      if (!(writes && statistics)) op.inputs.push_back(std::move(value));
    });
  }
}

TrackedPtr Follower::Find(const at::Tensor& tensor) const {
  return ledger_.Tracks(tensor) ? ledger_.Lookup(tensor) : nullptr;
}

void Follower::RecordRecipe(const Call& call, PendingOp& op) {
  const Auditor* auditor = step_->options.auditor;
  if (auditor != nullptr && !auditor->Trusts(op.call.id.signature)) return;
  op.recipe = Recipe::Record(call.op, call.arguments(), device_,
                             [&](const at::Tensor& tensor) { return Find(tensor); });
  if (!op.recipe) return;
  // A counter that goes up in place is better held than recomputed from a copy of its last state.
  for (const PendingOp::Write& write : op.writes) {
    const bool read = std::ranges::find(op.recipe->inputs, write.before) != op.recipe->inputs.end();
    if (!write.before || (read && (!write.before->recipe || op.recipe->is_region()))) {
      op.recipe = nullptr;
      return;
    }
  }
  if (op.recipe->is_region() && !op.planned) PinSources(*op.recipe);
  NoteInputs(*op.recipe, op.call.id.signature);
}

void Follower::NoteInputs(Recipe& recipe, uint64_t signature) {
  recipe.sequence = ++ops_seen_;
  for (const TrackedPtr& input : recipe.inputs) {
    input->read = true;
    input->shielded = IsWeightCast(*input) || (input->external && !step_->options.weights_declared);
    ledger_.Expose(input);
    if (step_->options.audits && !input->refilled) Auditor::Seal(*input, signature);
  }
}

// Gives the first output a cheaper recipe if there is one. The others are then left with none.
void Follower::TakeShortcut(const Call& call, PendingOp& op) {
  const auto made = std::ranges::find(op.outputs, nullptr, &SeenOp::Output::overwrites);
  if (made == op.outputs.end() || made->tensor != &call.results()[0].toTensor()) return;
  const auto find = [&](const at::Tensor& tensor) { return Find(tensor); };
  std::shared_ptr<Recipe> shortcut =
      FindShortcut(call, op.arguments, *op.recipe, made->value, find);
  if (!shortcut) return;
  for (const SeenOp::Output& output : op.outputs) output.value->recipe = nullptr;
  shortcut->outputs = {op.recipe->outputs[0]};
  shortcut->need_bytes = made->value->bytes;
  NoteInputs(*shortcut, op.call.id.signature);
  made->value->recipe = std::move(shortcut);
}

Need Follower::NeedOf(const Call& call, PendingOp& op) {
  const auto planned =
      op.planned ? std::optional(step_->plan->NeedBytes(op.planned)) : std::nullopt;
  Need need = headroom_.Estimate(call, op.call, planned);
  for (const PendingOp::Write& write : op.writes) {
    const int64_t rescue = write.before ? Ledger::OverwriteBytes(*write.before) : 0;
    need.likely_bytes += rescue;
    need.possible_bytes += rescue;
  }
  return need;
}

void Follower::RunKernel(const Call& call, PendingOp& op) {
  // An op that may have written anything before it fails cannot simply be run again.
  const bool retries = !device_.is_cpu() && !call.wrapped &&
                       call.op.role == OpTraits::Role::kKernel &&
                       (!op.overwrites || call.op.batch_norm) &&
                       (!call.op.random || (call.op.rerunnable && !op.other_stream));
  const auto run = [&] {
    op.observer->BeforeKernel(call);
    call.Run();
    op.observer->AfterKernel();
  };
  if (!retries) return run();
  const size_t base = call.stack.size() - call.arguments().size();
  op.arguments.assign(call.arguments().begin(), call.arguments().end());
  std::optional<Draw> draw;
  if (call.op.random) draw.emplace(call.op, op.arguments, device_);
  bool first = true;
  const auto attempt = [&] {
    if (!std::exchange(first, false)) {
      call.stack.resize(base);
      call.stack.insert(call.stack.end(), op.arguments.begin(), op.arguments.end());
      if (draw) draw->Rewind();
      op.start_bytes = backend_.AllocatedBytes();
      backend_.TakeHighWater();
    }
    run();
  };
  if (!op.room_bytes || !backend_.TryWithin(*op.room_bytes, attempt)) WithRetry(attempt);
}

void Follower::TrackResults(const Call& call, PendingOp& op) {
  const auto made_by_recipe = [&](const TrackedPtr& value, Recipe::Output output) {
    output.value = value;
    output.bytes = value->storage_bytes;
    op.recipe->outputs.push_back(std::move(output));
    value->recipe = op.recipe;
    ledger_.Expose(value);
    if (step_ && step_->options.audits && !value->uninitialized && !value->refilled)
      Auditor::Seal(*value, op.call.id.signature);
  };
  for (const SeenOp::Output& output : op.outputs) {
    if (!op.recipe) break;
    const auto input = std::ranges::find(op.recipe->inputs, output.overwrites);
    if (input == op.recipe->inputs.end()) continue;
    made_by_recipe(output.value,
                   {.overwritten_input = static_cast<int>(input - op.recipe->inputs.begin())});
  }
  if (call.op.region == OpTraits::Region::kBackward) ForgetDonated(call);
  int index = 0;
  for (const c10::IValue& result : call.results()) {
    ForEachTensor(result, [&](const at::Tensor& tensor) {
      const int position = index++;
      if (!ledger_.Tracks(tensor) || ledger_.Lookup(tensor)) return;
      TrackedPtr value = ledger_.Add(tensor);
      value->uninitialized = call.op.allocates;
      value->other_stream = op.other_stream;
      if (op.recipe) {
        made_by_recipe(value, {.result = position, .strides = c10::DimVector(tensor.strides())});
      }
      op.outputs.push_back({std::move(value), nullptr, &tensor});
    });
  }
}

void Follower::Finish(const Call& call, PendingOp& op) {
  const int64_t peak_bytes = std::max(TakeHighWater(), op.start_bytes);
  const int64_t need_bytes = peak_bytes - op.start_bytes;
  headroom_.Learn(op.call, need_bytes);
  TrackResults(call, op);
  if (!step_) return;
  if (op.recipe) {
    op.recipe->need_bytes = need_bytes + (call.op.random ? kGeneratorStateBytes : 0);
    if (call.op.casts || call.op.batch_norm) TakeShortcut(call, op);
  }
  op.arguments.clear();
  headroom_.AfterOp();

  if (op.planned) {
    step_->options.plan->Learn(op.planned, op.call.id.sizes, need_bytes);
    for (int output = 0; output < std::ssize(op.outputs); ++output) {
      step_->plan->Bind(op.planned, output, op.outputs[output].value);
    }
  }
  if (!step_->watched) return;
  const int64_t saving = ledger_.SavingBytes();
  step_->options.observer->AfterOp({.call = call,
                                    .signature = op.call.id.signature,
                                    .inputs = op.inputs,
                                    .outputs = op.outputs,
                                    .start_bytes = op.start_bytes + saving,
                                    .peak_bytes = peak_bytes + saving,
                                    .end_bytes = backend_.AllocatedBytes() + saving});
}

}  // namespace lowtide::core
