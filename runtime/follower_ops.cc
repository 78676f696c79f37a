// Follower: what happens around each op. This is the hot path.

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "runtime/follower.h"
#include "runtime/follower_state.h"
#include "runtime/memory/device.h"
#include "runtime/rerun/shortcuts.h"
#include "runtime/split/lists.h"

namespace lowtide::core {

struct Follower::PendingOp {
  Operands& operands;
  Reach reach = Reach::kUnseen;
  bool adopts = false;                   // Its large tensors come under the pager.
  std::shared_ptr<Step> step = nullptr;  // Null unless the op is one of its.
  bool watched = false;
  bool tracked = false;  // Its tensors become values.
  bool unwired = false;  // They are left as they are.
  bool recorded = false;
  bool by_rows = false;
  OpId planned = {};

  struct Loan {
    BufferPtr buffer;
    bool written;
  };
  absl::InlinedVector<Loan, 4> loans = {};
  absl::InlinedVector<const c10::StorageImpl*, 4> visits = {};
  std::shared_ptr<Recipe> recipe = nullptr;
  std::unique_lock<Lock> drawing = {};
  std::vector<c10::IValue> arguments = {};  // If they may be needed after the kernel.
  absl::InlinedVector<at::Tensor, 1> written = {};
  absl::InlinedVector<SeenOp::Output, 3> outputs = {};
  int64_t start_bytes = 0;
  int64_t rereads_bytes = 0;  // Of operands on the host that its kernel goes over many times.
};

namespace {

using Role = OpTraits::Role;
using Region = OpTraits::Region;

thread_local uint64_t followed_node = UINT64_MAX;  // This thread's last, as of its last op.

// Custom autograd functions run with grad mode off. The one around a compiled region runs only it.
bool BuildsGraph(const Call& call, const Operands& operands) {
  // The tensors inside a subclass need no gradients, so there it is a new node that tells.
  return call.op.region == Region::kForward ||
         (c10::GradMode::is_enabled() &&
          (operands.requires_grad || (InsideHandler() && LastNodeNumber() != followed_node)));
}

int64_t InputBytes(const Operands& operands) {
  int64_t bytes = 0;
  for (const Operand& operand : operands.list) {
    const at::Tensor& tensor = *operand.tensor;
    if (IsPlain(tensor) && TrainedLeaf(tensor) == nullptr) {
      bytes += static_cast<int64_t>(tensor.nbytes());
    }
  }
  return bytes;
}

}  // namespace

void Follower::OnCall(const Call& call) {
  const absl::Cleanup note_node = [] { followed_node = LastNodeNumber(); };
  const bool backward = CurrentBackwardPass() >= 0;
  Operands operands(call, device_, backward);
  const bool builds_graph = !backward && BuildsGraph(call, operands);
  if (Guide* guide = guide_; guide != nullptr && !pager_.frozen()) {
    if (operands.other_device && (operands.other_device->is_cuda() || !operands.touches_device)) {
      guide->OnOtherDevice(*operands.other_device, builds_graph);
    } else if (builds_graph && pass_over_ && operands.touches_device) {
      BeginPass(InputBytes(operands));
    }
    if (Follower* other = Engaged(); other != nullptr && other != this) return other->OnCall(call);
  }
  if (!operands.touches_device) return call.Run();
  if (call.op.lists && splits_lists_) {
    return RunInPieces(call, [&](const Call& piece) {
      Operands own(piece, device_, backward);
      Follow(piece, own);
    });
  }
  Follow(call, operands);
  if (Engaged() != this) RetireIfDone();
}

// Dropout's kernel can only be rerun on the default generator, which is then not the program's.
void Follower::OnDraw(c10::DeviceType type, absl::FunctionRef<void()> draw) {
  std::unique_lock lock(lock_, std::defer_lock);
  if (type == device_.type()) lock.lock();
  draw();
}

void Follower::Follow(const Call& call, Operands& operands) {
  PendingOp op{.operands = operands};
  absl::Cleanup on_failure = [&] {
    const Session session(*this);
    GiveBack(op);
  };
  {
    const Session session(*this);
    Prepare(call, op);
  }
  RunKernel(call, op);
  const Session session(*this);
  std::move(on_failure).Cancel();
  Finish(call, op);
}

void Follower::Prepare(const Call& call, PendingOp& op) {
  Operands& operands = op.operands;
  if (Leads() && !pager_.frozen()) {
    op.adopts = true;
    // Raw code calls `empty` between taking an address and using it.
    if (!call.op.allocates && operands.all_plain) op.reach = Reach::kAll;
  }
  const ReachScope reach(op.reach);
  if (op.adopts && step_ && !step_->op_running) Consult(call, op);

  const c10::Stream stream = CurrentStream(device_);
  // A compiled backward writes over what forward saved, and a custom op over whatever it likes.
  const bool clobbers = call.op.role == Role::kForeign || call.op.region == Region::kBackward;
  for (Operand& operand : operands.list) {
    const at::Tensor& tensor = *operand.tensor;
    const bool plain = IsPlain(tensor);
    const bool tracks = op.tracked && plain;
    if (op.adopts && plain && !op.unwired) {
      operand.buffer =
          Meet(tensor, (tracks || call.op.collective) && TrainedLeaf(tensor) != nullptr);
    } else {
      operand.buffer = pager_.Find(tensor.storage());
      if (op.unwired && plain && !operand.buffer) Count(tensor.storage());
    }
    if (tracks) {
      operand.value = Resolve(tensor, operand.buffer);
      if (op.recorded && operand.buffer && IsCustomOutput(tensor)) pager_.Renew(*operand.buffer);
    } else if (operand.written || clobbers) {
      const TrackedPtr known = lineage_.Lookup(tensor.storage());
      if (known) operand.value = lineage_.Refresh(known, operand.buffer);
    }
    if (!operand.buffer) {
      if (!op.adopts) pager_.Visit(op.visits.emplace_back(operand.storage), stream);
      continue;
    }
    if (pager_.frozen() || call.op.shares || call.op.collective) {
      pager_.Recall(*operand.buffer);
      pager_.Grant(*operand.buffer, call.op.collective ? Lease::kWork : Lease::kLife);
      operand.wanted = false;  // A block would be its own only until the call returns.
    }
    pager_.Borrow(*operand.buffer);
    const bool spared = call.op.role != Role::kForeign && operand.value && operand.value->weight;
    op.loans.push_back({operand.buffer, operand.written || (clobbers && !spared)});
  }
  const bool has_rows = call.op.rows != OpTraits::Rows::kNone && op.adopts && pager_.homes() > 0;
  if (has_rows) MakeWayForRows(call, operands);
  for (auto loan = op.loans.begin(); Operand& operand : operands.list) {
    if (!operand.buffer) continue;
    pager_.Present(*operand.buffer, stream, (loan++)->written, operand.wanted);
    operand.at_home = !operand.buffer->block;
    if (operand.at_home && has_rows)
      op.rereads_bytes += static_cast<int64_t>(operand.tensor->nbytes());
  }
  if (op.planned) op.step->options.policy->BindInputs(op.planned, operands.list);
  if (op.recorded && operands.all_plain && stream == lineage_.compute()) RecordRecipe(call, op);
  OverwriteOperands(call, op);

  if (op.watched) {
    op.start_bytes = plain_peak_bytes_ = PlainBytes();
    measures_op_ = true;
  }
}

// The step's part: its phase, its plan, and how much care the op needs.
void Follower::Consult(const Call& call, PendingOp& op) {
  Step& step = *step_;
  const bool builds_graph = BuildsGraph(call, op.operands);
  if (CurrentBackwardPass() >= 0) {
    SetPhase(Phase::kBackward);
  } else if (!IsForward(step.phase)) {
    // After backward, all is the optimizer's until an op builds a graph again.
    SetPhase(builds_graph ? Phase::kForward : Phase::kOptimizer);
  }
  if (IsForward(step.phase) && builds_graph && guide_ == nullptr && pass_over_) StartPass();
  op.adopts = !step.options.phases_only;
  if (!op.adopts) return;

  op.step = step_;
  op.watched = step.watched;
  step.op_running = true;
  observer().BeforeOp(call);
  if (call.op.region != Region::kNone && (saves_of_pass_ == 0 || step.phase == Phase::kBackward)) {
    UnpinAll();
  }
  if (step.options.evicts_all_saved) Evict(kNoLimit, /*urgent=*/false);

  bool named = true;
  bool rerun = true;
  int64_t need_bytes = 0;
  if (Policy* policy = step.options.policy.get()) {
    op.planned = policy->BeforeOp(op.operands.signature);
    if (op.planned)
      need_bytes = std::max<int64_t>(policy->plan().ops[op.planned.index].need_bytes, 0);
    if (!op.planned && step.phase != Phase::kOptimizer) ++step.stats.unmatched_ops;
    if (step.skimming() && (op.planned || step.phase == Phase::kOptimizer)) {
      named = op.planned && policy->cursor().RoleOf(op.planned).named;
      rerun = op.planned && policy->cursor().RoleOf(op.planned).rerun;
    }
  }
  op.tracked = named || rerun;
  op.unwired = !op.tracked && !call.op.collective && need_bytes < step.least_wired_bytes;
  step.CountOp(op.tracked, op.unwired);
  const bool graded = c10::GradMode::is_enabled() || call.op.region == Region::kForward;
  op.recorded = rerun && graded && IsForward(step.phase);
  if (!graded) ungraded_node = LastNodeNumber();
}

BufferPtr Follower::Meet(const at::TensorBase& tensor, bool weight) {
  const c10::Storage& storage = tensor.storage();
  if (BufferPtr buffer = pager_.Find(storage)) return buffer;
  const bool spilled = pager_.IsSpilled(storage);
  Count(storage);
  if (const TrackedPtr known = lineage_.Lookup(storage)) weight |= known->weight;
  if (!weight && !spilled && std::cmp_less(storage.nbytes(), pager_.least_paged_bytes())) {
    return nullptr;
  }
  weight = weight || TrainedLeaf(tensor) != nullptr;
  BufferPtr buffer =
      pager_.Adopt(tensor, weight ? Pager::Origin::kWeight : Pager::Origin::kUnknown);
  if (buffer && !weight && step_ && step_->has_unwired) pager_.Grant(*buffer, Lease::kStep);
  return buffer;
}

void Follower::Count(const c10::Storage& storage) {
  if (const int64_t counted_bytes = pager_.IsSpilled(storage) ? 0 : backend_.Count(storage)) {
    allocator_.OnCounted();
    observer().OnAdopted(counted_bytes);
  }
}

TrackedPtr Follower::Resolve(const at::TensorBase& tensor, const BufferPtr& buffer) {
  TrackedPtr value = lineage_.Lookup(tensor.storage());
  if (value) {
    value = lineage_.Refresh(std::move(value), buffer);
  } else {
    value = lineage_.Add(tensor.storage(), buffer);
    value->external = !buffer || !buffer->fleeting;  // Or else a skimmed op has made it.
  }
  if (!value->held && !value->weight) value->weight = TrainedLeaf(tensor) != nullptr;
  observer().OnInput(value, tensor);
  return value;
}

TrackedPtr Follower::FindSource(const at::Tensor& tensor) const {
  TrackedPtr value = HasBytesOn(tensor, device_) ? lineage_.Lookup(tensor.storage()) : nullptr;
  return value && lineage_.Trusted(*value) ? value : nullptr;
}

void Follower::RecordRecipe(const Call& call, PendingOp& op) {
  if (op.operands.grows_empty || op.operands.samples) return;
  if (call.op.random) op.drawing = std::unique_lock(lock_);
  std::shared_ptr<Recipe> recipe =
      Recipe::Record(call.op, call.arguments(), device_,
                     [&](const at::Tensor& tensor) { return FindSource(tensor); });
  // To put settings back for a rerun would change them under other threads.
  if (!recipe || !recipe->settings().AgreeWith(*lasting_settings_)) return;
  for (const Operand& operand : op.operands.list) {
    if (!operand.written || !operand.input) continue;
    // A counter that goes up in place is better held than recomputed from a copy of its last state.
    const bool source = std::ranges::find(recipe->inputs, operand.value) != recipe->inputs.end();
    if (!source || !operand.value->recipe || recipe->is_region()) return;
  }
  // Few regions save their inputs, and by the time that an eviction is called for, the program has
  // let go of those. Without them, one rerun would have to start from the model's first region.
  if (recipe->is_region() && !op.planned) {
    for (const TrackedPtr& input : recipe->inputs) {
      if (!input->external && lineage_.Pin(*input)) op.step->pinned.push_back(input);
    }
  }
  if (call.op.casts || call.op.batch_norm) op.arguments = call.arguments().vec();
  recipe->sequence = ++recipes_;
  op.recipe = std::move(recipe);
}

void Follower::UnpinAll() {
  for (const TrackedPtr& value : std::exchange(step_->pinned, {})) lineage_.Unpin(*value);
}

void Follower::OverwriteOperands(const Call& call, PendingOp& op) {
  const bool foreign = call.op.role == Role::kForeign;
  const Phase phase = op.step ? op.step->phase : Phase::kOptimizer;
  for (const Operand& operand : op.operands.list) {
    if (!operand.value || !(operand.written || foreign)) continue;
    if (!operand.written) {
      lineage_.Spoil(operand.value);
      continue;
    }
    // This is how sharded training brings back a weight whose storage it had taken away.
    const bool refills = phase != Phase::kOptimizer && (call.op.copies || foreign) &&
                         (!c10::GradMode::is_enabled() || operand.value->external);
    if (op.step && operand.value->weight && !refills && !IsForward(phase)) {
      op.step->stats.updated = true;
    }
    TrackedPtr value = lineage_.Overwrite(operand.value);
    value->refilled |= refills && value->external;
    value->place = -1;
    if (!op.tracked) continue;
    op.written.push_back(*operand.tensor);
    op.outputs.push_back({std::move(value), operand.value});
  }
}

// The library keeps the memory that it takes, so that must not spill.
void Follower::PrepareMatmuls() {
  const Shortage outer = std::exchange(KernelContext::current.shortage, Shortage::kExceed);
  const absl::Cleanup restore = [&] { KernelContext::current.shortage = outer; };
  backend_.PrepareMatmuls();
}

void Follower::RunKernel(const Call& call, PendingOp& op) {
  const ReachScope reach(op.reach);
  const KernelContext outer = KernelContext::current;
  const absl::Cleanup restore = [&] { KernelContext::current = outer; };
  if (call.op.multiplies && op.adopts) PrepareMatmuls();
  const auto kernel = [&] {
    if (op.rereads_bytes == 0 || !RunByRows(call, op.operands)) return call.Run();
    op.rereads_bytes = 0;
    op.by_rows = true;
  };
  const auto run = [&] {
    if (!op.watched) return kernel();
    if (const std::scoped_lock lock(lock_); op.step == step_) observer().BeforeKernel(call);
    KernelContext::current.observed = true;
    kernel();
    if (const std::scoped_lock lock(lock_); op.step == step_) observer().AfterKernel();
  };
  if (!call.op.convolves || device_.is_cpu() || !at::globalContext().benchmarkCuDNN()) return run();

  // cuDNN tries kernels with whatever workspace it can get. Refused, it goes on to leaner ones.
  const torch::jit::Stack arguments = call.stack;
  try {
    KernelContext::current.shortage = Shortage::kRefuse;
    run();
  } catch (const c10::OutOfMemoryError&) {  // Not even its output had room.
    KernelContext::current = outer;
    call.stack = arguments;
    run();
  }
}

void Follower::GiveBack(PendingOp& op) {
  if (op.step) {
    op.step->op_running = false;
    measures_op_ = false;
  }
  for (const PendingOp::Loan& loan : op.loans) pager_.GiveBack(*loan.buffer, loan.written);
  for (const c10::StorageImpl* storage : op.visits) pager_.EndVisit(storage);
}

void Follower::TakeResults(const Call& call, PendingOp& op) {
  const auto made_by_recipe = [&](const TrackedPtr& value, Recipe::Output output) {
    output.value = value;
    output.bytes = value->storage_bytes;
    op.recipe->outputs.push_back(std::move(output));
    value->recipe = op.recipe;
  };
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    op.outputs[i].tensor = &op.written[i];
    if (!op.recipe) continue;
    const auto input = std::ranges::find(op.recipe->inputs, op.outputs[i].overwrites);
    if (input == op.recipe->inputs.end()) continue;
    made_by_recipe(op.outputs[i].value,
                   {.overwritten_input = static_cast<int>(input - op.recipe->inputs.begin())});
  }
  const bool forward = op.step && IsForward(op.step->phase);
  const Pager::Origin origin = call.op.collective ? Pager::Origin::kWork
                               : forward          ? Pager::Origin::kForward
                                                  : Pager::Origin::kFresh;
  const auto take = [&](const at::Tensor& tensor, int position) {
    if (!IsPlain(tensor) || !HasBytesOn(tensor, device_)) return;
    const c10::Storage& storage = tensor.storage();
    BufferPtr buffer = pager_.Find(storage);
    if (TrackedPtr known = lineage_.Lookup(storage)) {
      // Backward has written a gradient over a saved value. No recipe can have read that one.
      const bool donated = call.op.region == Region::kBackward && !known->weight &&
                           !known->claimed() &&
                           !std::ranges::count(op.outputs, known, &SeenOp::Output::value);
      if (!donated) return;
      lineage_.Forget(*known);
    }
    const bool operand =
        std::ranges::count(op.operands.list, storage.unsafeGetStorageImpl(), &Operand::storage) > 0;
    if (!buffer && !operand &&
        (op.recipe || std::cmp_greater_equal(storage.nbytes(), pager_.least_paged_bytes()) ||
         (op.tracked && forward) || pager_.IsSpilled(storage))) {
      buffer = pager_.Adopt(tensor, origin);
    }
    if (!op.tracked) return;
    TrackedPtr value = lineage_.Add(storage, buffer);
    if (op.recipe && buffer) {
      made_by_recipe(value, {.result = position, .strides = c10::DimVector(tensor.strides())});
    }
    op.outputs.push_back({std::move(value), nullptr, &tensor});
  };
  int position = 0;
  for (const c10::IValue& result : call.results()) {
    ForEachTensor(result, [&](const at::Tensor& tensor) { take(tensor, position++); });
  }
}

// Gives the first output a cheaper recipe if there is one. The others are then left with none.
void Follower::TakeShortcut(const Call& call, PendingOp& op) {
  const auto made = std::ranges::find(op.outputs, nullptr, &SeenOp::Output::overwrites);
  if (made == op.outputs.end() || made->tensor != &call.results()[0].toTensor() ||
      !made->value->recipe) {
    return;
  }
  const auto find = [&](const at::Tensor& tensor) { return FindSource(tensor); };
  std::shared_ptr<Recipe> shortcut =
      FindShortcut(call, op.arguments, *op.recipe, made->value, find);
  if (!shortcut) return;
  for (const SeenOp::Output& output : op.outputs) output.value->recipe = nullptr;
  shortcut->outputs = {op.recipe->outputs[0]};
  shortcut->sequence = ++recipes_;
  made->value->recipe = std::move(shortcut);
}

void Follower::Finish(const Call& call, PendingOp& op) {
  op.drawing = {};
  GiveBack(op);
  if (op.step != step_) op.step = nullptr;  // Another thread has ended it.
  if (op.adopts && !op.unwired) TakeResults(call, op);
  if (!op.step) return;
  op.step->stats.split_ops += op.by_rows ? 1 : 0;
  if (op.rereads_bytes > op.step->slowest_op_bytes) {
    op.step->slowest_op_bytes = op.rereads_bytes;
    op.step->stats.slowest_op = call.op.handle.schema().name();
  }
  if (!op.arguments.empty()) TakeShortcut(call, op);
  op.arguments.clear();

  for (int output = 0; op.planned && output < std::ssize(op.outputs); ++output) {
    op.step->options.policy->BindOutput(op.planned, output, op.outputs[output].value);
  }
  if (!op.watched) return;
  absl::InlinedVector<TrackedPtr, 4> inputs;
  for (const Operand& operand : op.operands.list) {
    if (operand.input && operand.value) inputs.push_back(operand.value);
  }
  const int64_t end_bytes = PlainBytes();
  observer().AfterOp({.call = call,
                      .signature = op.operands.signature.hash,
                      .inputs = inputs,
                      .outputs = op.outputs,
                      .start_bytes = op.start_bytes,
                      .peak_bytes = std::max(plain_peak_bytes_, end_bytes),
                      .end_bytes = end_bytes});
}

}  // namespace lowtide::core
