#include "profiler/recorder.h"

#include <c10/core/GradMode.h>
#include <torch/version.h>

#include <algorithm>
#include <atomic>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/units.h"
#include "runtime/follower.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

// Large enough to reach the link's full speed.
constexpr int64_t kLinkProbeBytes = 32 * kMiB;

std::atomic<int64_t> recordings = 0;

Dtype DtypeOf(c10::ScalarType type) { return ParseDtype(c10::toString(type)); }

std::vector<TensorType> TensorsOf(const Call& call) {
  std::vector<TensorType> types;
  for (const c10::IValue& argument : call.arguments()) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_nested())
        types.push_back({DtypeOf(tensor.scalar_type()), tensor.sizes().vec()});
    });
  }
  return types;
}

}  // namespace

Recorder::Recorder(const Subject& subject, c10::Device device)
    : subject_(subject), device_(device), serial_(++recordings), timer_(device) {}

ValueId Recorder::IdOf(const Tracked& value) const {
  return value.recording == serial_ && !overflowed() ? value.recorded : ValueId();
}

ValueId Recorder::IdOf(const at::TensorBase& tensor) const {
  if (!IsPlain(tensor)) return {};
  const auto found = latest_.find(tensor.storage().unsafeGetStorageImpl());
  return found == latest_.end() ? ValueId() : found->second;
}

ValueId Recorder::AddValue(const TrackedPtr& value, const at::TensorBase& tensor, Kind kind) {
  const ValueId id(std::ssize(graph_.values));
  Value& added = graph_.values.emplace_back();
  added.kind = kind;
  added.dtype = DtypeOf(tensor.scalar_type());
  // Its first reader may see it transposed or flattened.
  const bool rearranged =
      tensor.is_view() && IsPlain(tensor._base()) && tensor._base().numel() == tensor.numel();
  added.shape = (rearranged ? tensor._base() : tensor).sizes().vec();
  added.bytes = value->bytes;
  added.stable = !value->refilled;
  value->recorded = id;
  value->recording = serial_;
  watches_.push_back({.value = value});
  latest_[tensor.storage().unsafeGetStorageImpl()] = id;
  if (!value->weight || !value->external) WatchProgram(id);
  if (const BufferPtr& buffer = value->buffer) {
    chains_.try_emplace(buffer, Chain{buffer, buffer->trips, buffer->exposed})
        .first->second.values.push_back(id);
  }
  return id;
}

std::string Recorder::SourceOf(const BufferPtr& buffer) const {
  const auto chain = chains_.find(buffer);
  const OpId op = chain != chains_.end() ? graph_[chain->second.values.front()].producer : OpId();
  return op && op < graph_.end() ? graph_[op].source : "";
}

void Recorder::WatchProgram(ValueId id) {
  if (!std::exchange(watches_[id.index].in_program, true)) in_program_.push_back(id);
}

// Nothing tells of a tensor being dropped while Lowtide holds its storage, so this asks.
void Recorder::PollProgram() {
  const OpId now = graph_.end();
  std::erase_if(in_program_, [&](ValueId id) {
    Watch& watch = watches_[id.index];
    if (!watch.in_program) return true;
    const TrackedPtr tracked = watch.value.lock();
    if (tracked && tracked->InProgram()) return false;
    watch.in_program = false;
    Value& value = graph_[id];
    if (!value.released) value.released = now;
    if (!value.unpacked.empty() && !value.unpacked.back().end) value.unpacked.back().end = now;
    if (!tracked || tracked->saves.empty()) value.freed = now;
    if (!tracked || !tracked->buffer) return true;
    if (tracked->buffer->streams.size() > 1) value.stable = value.recomputable = false;
    if (tracked->buffer->lease == Lease::kWork || tracked->buffer->lease == Lease::kLife) {
      value.saved = false;
    }
    return true;
  });
}

void Recorder::BeforeOp(const Call& call) {
  if (overflowed()) return;
  PollProgram();
  pending_ = {};
  pending_.name = call.op.handle.schema().name();
  pending_.phase = phase_;
  pending_.arguments = TensorsOf(call);
  Locate(pending_);
}

void Recorder::Locate(Op& op) {
  if (phase_ != Phase::kBackward) {
    // Autograd makes a node just before its op runs; ops that have none come later.
    if (IsForward(phase_)) forward_ops_.try_emplace(LastNodeNumber(), graph_.end());
    if (!subject_.locate) return;
    Location location = subject_.locate();
    op.module = std::move(location.module);
    op.source = std::move(location.source);
    pending_in_model_ = location.in_model;
    return;
  }
  // A view's node is charged to the op after it, and a gradient's accumulation to the op before.
  const auto forward = forward_ops_.lower_bound(RunningNodeNumber().value_or(UINT64_MAX));
  if (forward != forward_ops_.end() && forward->second < graph_.end()) {
    op.forward_op = forward->second;
  } else if (!graph_.ops.empty()) {
    op.forward_op = graph_.ops.back().forward_op;
  }
  if (!op.forward_op) return;
  op.module = graph_[op.forward_op].module;
  op.source = graph_[op.forward_op].source;
}

void Recorder::OnInput(const TrackedPtr& value, const at::TensorBase& tensor) {
  if (overflowed()) return;
  ValueId id = IdOf(*value);
  if (!id) {
    Kind kind = IsForward(phase_) ? Kind::kInput : Kind::kTemporary;
    if (phase_ == Phase::kOptimizer) kind = Kind::kOptimizerState;
    id = AddValue(value, tensor, value->weight ? Kind::kParameter : kind);
  }
  const at::TensorBase* leaf = IsForward(phase_) ? TrainedLeaf(tensor) : nullptr;
  if (leaf != nullptr) WatchGradient(*leaf, id);
}

void Recorder::WatchGradient(const at::TensorBase& leaf, ValueId parameter) {
  std::unique_ptr<GradientWatch>& watch = gradient_watches_[leaf.unsafeGetTensorImpl()];
  if (watch && !watch->ended()) return;
  watch = std::make_unique<GradientWatch>(leaf, [this, parameter](const at::Tensor& tensor) {
    const auto bytes = static_cast<int64_t>(tensor.numel() * tensor.itemsize());
    ready_.push_back({parameter, IdOf(tensor.grad()), bytes, graph_.end()});
  });
}

void Recorder::BeforeKernel(const Call& call) {
  if (!overflowed()) timer_.BeforeKernel(call);
}

void Recorder::AfterKernel() {
  if (!overflowed()) timer_.AfterKernel();
}

void Recorder::AfterOp(const SeenOp& seen) {
  if (overflowed()) return;
  timer_.AfterOp(seen);
  pending_.signature = seen.signature;
  pending_.start_bytes = seen.start_bytes;
  pending_.peak_bytes = seen.peak_bytes;
  pending_.end_bytes = seen.end_bytes;
  absl::flat_hash_set<ValueId> listed;
  for (const TrackedPtr& input : seen.inputs) {
    const ValueId id = IdOf(*input);
    if (id && listed.insert(id).second) pending_.inputs.push_back(id);
  }
  for (const SeenOp::Output& output : seen.outputs) {
    const Recipe* recipe = output.value->recipe.get();
    if (recipe == nullptr || !recipe->shortcut) continue;
    // Those of the op's own outputs that it reads have no id yet. They are saved, and tiny.
    Shortcut shortcut{.inputs = {}, .time_share = recipe->shortcut->time_share};
    for (const TrackedPtr& input : recipe->inputs) {
      if (const ValueId id = IdOf(*input)) shortcut.inputs.push_back(id);
    }
    pending_.shortcut = std::move(shortcut);
  }
  for (const SeenOp::Output& output : seen.outputs) AddOutput(output);
  if (std::ranges::any_of(seen.outputs,
                          [](auto& output) { return output.value->recipe != nullptr; })) {
    for (const ValueId input : pending_.inputs) watches_[input.index].read = true;
  }
  graph_.ops.push_back(std::move(pending_));
  in_model_.push_back(pending_in_model_);
}

void Recorder::AddOutput(const SeenOp::Output& output) {
  const ValueId before = output.overwrites ? IdOf(*output.overwrites) : ValueId();
  const Kind fresh = IsForward(phase_) ? Kind::kActivation : Kind::kTemporary;
  const ValueId id = AddValue(output.value, *output.tensor, before ? graph_[before].kind : fresh);
  pending_.outputs.push_back(id);
  Value& value = graph_[id];
  value.producer = graph_.end();
  value.recomputable = output.value->recipe != nullptr;
  value.saved = !output.value->saves.empty();
  if (!before) return;

  Value& old = graph_[before];
  const OpId after(graph_.end().index + 1);
  value.overwrites = before;
  value.shape = old.shape;
  old.freed = after;
  if (!old.released) old.released = after;
  if (!old.unpacked.empty() && !old.unpacked.back().end) old.unpacked.back().end = after;
  old.saved = old.saved && !old.unpacked.empty();
  watches_[before.index] = {};
}

void Recorder::OnAdopted(int64_t bytes) { adoptions_.emplace_back(graph_.end(), bytes); }

void Recorder::OnSaved(const TrackedPtr& value) {
  if (const ValueId id = IdOf(*value)) graph_[id].saved = true;
}

void Recorder::OnUnpacked(const TrackedPtr& value) {
  const ValueId id = IdOf(*value);
  if (!id) return;
  std::vector<Span>& spans = graph_[id].unpacked;
  if (spans.empty() || spans.back().end) spans.push_back({.begin = graph_.end(), .end = {}});
  WatchProgram(id);
}

void Recorder::OnUnsaved(const Tracked& value) {
  const ValueId id = IdOf(value);
  if (id && value.saves.empty() && !watches_[id.index].in_program) graph_[id].freed = graph_.end();
}

void Recorder::OnSpoiled(const TrackedPtr& value) {
  const ValueId id = IdOf(*value);
  if (!id) return;
  graph_[id].recomputable = false;
  if (watches_[id.index].read) graph_[id].stable = false;
  watches_[id.index].value = value;
  if (const auto chain = chains_.find(value->buffer); chain != chains_.end()) {
    CheckLease(chain->second);
  }
}

// A pointer that is taken after backward is a checkpoint's, or a raw optimizer's, which does well
// enough on the host's memory.
void Recorder::CheckLease(Chain& chain) const {
  const BufferPtr buffer = chain.buffer.lock();
  if (!buffer) return;
  const bool tripped = std::exchange(chain.trips, buffer->trips) != buffer->trips;
  chain.exposed = buffer->exposed;
  chain.fixed |= buffer->lease > Lease::kStep || (tripped && phase_ != Phase::kOptimizer);
}

void Recorder::OnPhase(Phase phase) {
  for (auto& [buffer, chain] : chains_) CheckLease(chain);
  phase_ = phase;
}

void Recorder::OnStepEnd(Pager& pager) {
  if (overflowed()) return;
  pager.PollAll();
  // What no op has met is in the way all the same.
  for (const BufferPtr& buffer : pager.All()) {
    if (chains_.contains(buffer) || buffer->bytes < pager.least_paged_bytes()) continue;
    const ValueId id(std::ssize(graph_.values));
    Value& idle = graph_.values.emplace_back();
    idle.kind = Kind::kTemporary;
    idle.dtype = DtypeOf(c10::kByte);
    idle.shape = {buffer->bytes};
    idle.bytes = buffer->counted_bytes;
    watches_.emplace_back();
    chains_.emplace(buffer, Chain{.buffer = buffer, .trips = buffer->trips, .values = {id}});
  }
  OnPhase(phase_);
  for (const auto& [buffer, chain] : chains_) {
    const Value& first = graph_[chain.values.front()];
    if (!first.producer) lasting_.emplace_back(chain.values.front(), buffer);
    Paging paging = chain.exposed ? Paging::kIfNeeded : Paging::kFreely;
    if (chain.fixed || first.bytes < pager.least_paged_bytes()) paging = Paging::kNever;
    for (const ValueId id : chain.values) graph_[id].paging = paging;
  }
}

// The loss begins where the model returns for the last time before backward.
void Recorder::MarkLoss() {
  if (std::ranges::count(graph_.ops, Phase::kLoss, &Op::phase) > 0 ||
      std::ranges::count(in_model_, true) == 0) {
    return;
  }
  size_t after_model = 0;  // The first op that is not the model's, if this pass has had one.
  for (size_t op = 0; op < graph_.ops.size(); ++op) {
    if (IsForward(graph_.ops[op].phase)) {
      if (in_model_[op]) after_model = op + 1;
      continue;
    }
    for (; after_model > 0 && after_model < op; ++after_model) {
      graph_.ops[after_model].phase = Phase::kLoss;
    }
    after_model = 0;
  }
}

void Recorder::Label(ValueId id, Kind kind, const std::string& name) {
  for (; id; id = graph_[id].overwrites) {
    graph_[id].kind = kind;
    graph_[id].name = name;
  }
}

void Recorder::LabelAll() {
  for (ValueId id(0); id.index < std::ssize(graph_.values); ++id.index) {
    const Value& value = graph_[id];
    const bool lasts = value.freed == graph_.end() && value.producer;
    if (!lasts || value.kind != Kind::kTemporary) continue;
    const bool by_optimizer = graph_[value.producer].phase == Phase::kOptimizer;
    Label(id, by_optimizer ? Kind::kOptimizerState : Kind::kGradient, "");
  }
  if (subject_.tensors) {
    for (const NamedTensor& named : subject_.tensors()) {
      Label(IdOf(named.tensor), named.kind, named.name);
    }
  }
  for (const Ready& ready : ready_) {
    Label(ready.gradient, Kind::kGradient, graph_[ready.parameter].name);
  }
  for (Value& value : graph_.values) {
    if (!value.overwrites) continue;
    value.kind = graph_[value.overwrites].kind;
    value.name = graph_[value.overwrites].name;
  }
}

DeviceInfo Recorder::DescribeDevice() const {
  int64_t largest_bytes = 0;
  for (const Value& value : graph_.values) {
    if (value.saved || value.paging > Paging::kNever)
      largest_bytes = std::max(largest_bytes, value.bytes);
  }
  Follower& follower = Follower::For(device_);
  const HostHeap::Usage host = follower.host();
  const int64_t probe_bytes = std::max(
      std::min({kLinkProbeBytes, largest_bytes, follower.limit_bytes() / 8}), kLeastProbeBytes);
  // Unless the user says otherwise, activations take only half.
  const bool exact = host.limited_by_user || !host.failure.ok();
  return {.type = c10::DeviceTypeName(device_.type(), /*lower_case=*/true),
          .name = DeviceName(device_),
          .capacity_bytes = CapacityBytes(device_),
          .host_limit_bytes = exact ? host.limit_bytes : host.limit_bytes / 2,
          .link = TimeLink(device_, probe_bytes),
          .host_capacity_bytes = exact ? std::nullopt : std::optional(host.limit_bytes)};
}

Profile Recorder::Finish() {
  const Unintercepted unseen;
  PollProgram();
  timer_.Fill(graph_);
  const OpId end = graph_.end();
  for (Value& value : graph_.values) {
    if (!value.released) value.released = end;
    if (!value.freed) value.freed = end;
    if (!value.unpacked.empty() && !value.unpacked.back().end) value.unpacked.back().end = end;
    if (!value.producer) {
      // A plan cannot name it, so cannot hold it once the program has let go.
      if (!value.saved && value.freed < end && IsForward(graph_[value.freed].phase)) {
        value.stable = false;
      }
      value.saved = false;
    }
  }
  LabelAll();
  MarkLoss();
  for (const auto& [id, weak] : lasting_) {
    // Whoever has had an input's address may be filling it for the next step.
    const BufferPtr buffer = weak.lock();
    if (buffer && buffer->trips > 0 && graph_[id].kind == Kind::kInput) {
      graph_[id].paging = Paging::kNever;
    }
  }

  int64_t adopted_later = 0;
  for (OpId op(end.index - 1); op; --op.index) {
    for (; !adoptions_.empty() && adoptions_.back().first > op; adoptions_.pop_back()) {
      adopted_later += adoptions_.back().second;
    }
    graph_[op].start_bytes += adopted_later;
    graph_[op].peak_bytes += adopted_later;
    graph_[op].end_bytes += adopted_later;
  }

  Profile profile;
  // With several backward passes, a gradient is complete after the last.
  absl::flat_hash_set<ValueId> listed;
  for (const Ready& ready : std::views::reverse(ready_)) {
    if (!listed.insert(ready.parameter).second) continue;
    profile.gradients.push_back({graph_[ready.parameter].name, ready.bytes, ready.op});
  }
  std::ranges::reverse(profile.gradients);

  profile.model = {.name = subject_.name, .fingerprint = Fingerprint(subject_)};
  if (subject_.script_as_written) profile.model.script_as_written = true;
  profile.device = DescribeDevice();
  profile.torch_version = TORCH_VERSION;
  profile.graph = std::move(graph_);
  return profile;
}

}  // namespace lowtide::core
