#include "profiler/recorder.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/version.h>

#include <algorithm>
#include <atomic>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/units.h"
#include "runtime/device.h"

namespace lowtide::core {
namespace {

// Large enough to reach the link's full speed.
constexpr int64_t kLinkProbeBytes = 32 * kMiB;
constexpr int kMostArgumentsShown = 8;

std::atomic<int64_t> recordings = 0;

std::string TypeName(c10::ScalarType type) {
  switch (type) {
    case c10::kDouble:
      return "f64";
    case c10::kFloat:
      return "f32";
    case c10::kHalf:
      return "f16";
    case c10::kBFloat16:
      return "bf16";
    case c10::kLong:
      return "i64";
    case c10::kInt:
      return "i32";
    case c10::kByte:
      return "u8";
    default:
      return absl::AsciiStrToLower(c10::toString(type));
  }
}

std::string DescribeArguments(const Call& call) {
  std::string text;
  int count = 0;
  for (const c10::IValue& argument : call.arguments()) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.is_nested() || ++count > kMostArgumentsShown) return;
      absl::StrAppend(&text, count > 1 ? ", " : "", TypeName(tensor.scalar_type()), "[",
                      absl::StrJoin(tensor.sizes(), ","), "]");
    });
  }
  if (count > kMostArgumentsShown) {
    absl::StrAppend(&text, " and ", count - kMostArgumentsShown, " more");
  }
  return text;
}

class AfterNode final : public torch::autograd::FunctionPostHook {
 public:
  explicit AfterNode(std::function<void()> call) : call_(std::move(call)) {}

  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& outputs,
      const torch::autograd::variable_list& /*inputs*/) override {
    call_();
    return outputs;
  }

 private:
  std::function<void()> call_;
};

}  // namespace

Recorder::Recorder(const Subject& subject, c10::Device device)
    : subject_(subject), device_(device), serial_(++recordings), timer_(device) {}

Recorder::~Recorder() {
  for (const auto& [parameter, unhook] : unhooks_) unhook();
}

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
  added.dtype = TypeName(tensor.scalar_type());
  added.shape = tensor.sizes().vec();
  added.bytes = value->bytes;
  added.stable = !value->refilled;
  value->recorded = id;
  value->recording = serial_;
  watches_.push_back({.value = value});
  latest_[tensor.storage().unsafeGetStorageImpl()] = id;
  if (!value->weight || !value->external) WatchProgram(id);
  return id;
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
    if (!tracked || tracked->slots.empty()) value.freed = now;
    if (tracked && tracked->other_stream) value.saved = value.stable = false;
    return true;
  });
}

void Recorder::BeforeOp(const Call& call) {
  if (overflowed()) return;
  PollProgram();
  pending_ = {};
  pending_.name = call.op.handle.schema().name();
  pending_.phase = phase_;
  pending_.arguments = DescribeArguments(call);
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
  if (leaf != nullptr && !unhooks_.contains(leaf->unsafeGetTensorImpl())) WatchGradient(*leaf, id);
}

void Recorder::WatchGradient(const at::TensorBase& leaf, ValueId parameter) {
  const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf);
  if (!node) return;
  const at::Tensor tensor(leaf);
  const uintptr_t key = node->add_post_hook(std::make_unique<AfterNode>([this, tensor, parameter] {
    const auto bytes = static_cast<int64_t>(tensor.numel() * tensor.itemsize());
    ready_.push_back({parameter, IdOf(tensor.grad()), bytes, graph_.end()});
  }));
  unhooks_[leaf.unsafeGetTensorImpl()] = [node, key] { node->del_post_hook(key); };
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
  graph_.ops.push_back(std::move(pending_));
}

void Recorder::AddOutput(const SeenOp::Output& output) {
  const ValueId before = output.overwrites ? IdOf(*output.overwrites) : ValueId();
  const Kind fresh = IsForward(phase_) ? Kind::kActivation : Kind::kTemporary;
  const ValueId id = AddValue(output.value, *output.tensor, before ? graph_[before].kind : fresh);
  pending_.outputs.push_back(id);
  Value& value = graph_[id];
  value.producer = graph_.end();
  value.recomputable = output.value->recipe != nullptr;
  value.saved = !output.value->slots.empty();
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
  if (id && value.slots.empty() && !watches_[id.index].in_program) graph_[id].freed = graph_.end();
}

void Recorder::OnSpoiled(const TrackedPtr& value, bool was_read) {
  const ValueId id = IdOf(*value);
  if (!id) return;
  graph_[id].recomputable = false;
  if (was_read) graph_[id].stable = false;
  watches_[id.index].value = value;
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

Profile Recorder::Finish(SwapTier& tier, int64_t room_bytes) {
  const Unintercepted unseen;
  PollProgram();
  timer_.Fill(graph_);
  const OpId end = graph_.end();
  int64_t largest_saved_bytes = 0;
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
    if (value.saved) largest_saved_bytes = std::max(largest_saved_bytes, value.bytes);
  }
  LabelAll();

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

  const int64_t probe_bytes =
      std::max(std::min({kLinkProbeBytes, largest_saved_bytes, room_bytes}), 4 * kKiB);
  profile.model = {.name = subject_.name, .fingerprint = Fingerprint(subject_)};
  profile.device = {.type = c10::DeviceTypeName(device_.type(), /*lower_case=*/true),
                    .name = DeviceName(device_),
                    .capacity_bytes = CapacityBytes(device_),
                    .host_limit_bytes = tier.limit_bytes(),
                    .link = TimeLink(tier, probe_bytes)};
  profile.torch_version = TORCH_VERSION;
  profile.graph = std::move(graph_);
  return profile;
}

}  // namespace lowtide::core
