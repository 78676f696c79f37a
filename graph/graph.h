// One training step as plain data: the ops that ran, the values they made, and what both cost.
//
// Memory figures describe the step as plain PyTorch would run it, even if it was measured while
// values were being evicted.

#ifndef LOWTIDE_GRAPH_GRAPH_H_
#define LOWTIDE_GRAPH_GRAPH_H_

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/tensor_type.h"

namespace lowtide::core {

// An index that cannot be mixed up with an index of something else. The default is "none".
template <typename Tag>
struct Id {
  int32_t index = -1;

  constexpr Id() = default;
  constexpr explicit Id(int64_t position) : index(static_cast<int32_t>(position)) {}
  constexpr explicit operator bool() const { return index >= 0; }
  constexpr auto operator<=>(const Id&) const = default;

  template <typename H>
  friend H AbslHashValue(H state, Id id) {
    return H::combine(std::move(state), id.index);
  }
};

// Also a moment: "at op k" is just before op k starts, and OpId(ops.size()) is the step's end.
using OpId = Id<struct OpTag>;
using ValueId = Id<struct ValueTag>;

// The ops from `begin` up to, but without, `end`.
struct Span {
  OpId begin;
  OpId end;

  bool operator==(const Span&) const = default;
};

enum class Phase : uint8_t { kForward, kLoss, kBackward, kOptimizer };

constexpr bool IsForward(Phase phase) { return phase == Phase::kForward || phase == Phase::kLoss; }

enum class Kind : uint8_t {
  kParameter,
  kBuffer,
  kInput,
  kActivation,  // Made in forward or by the loss.
  kGradient,
  kOptimizerState,
  kTemporary,
};

// A cheaper way to an op's recomputable outputs than the op itself, with the same bits.
struct Shortcut {
  std::vector<ValueId> inputs;
  double time_share = 1;  // Of the op's device time.
};

// One kernel-level call, below autograd and autocast. Views are not ops.
struct Op {
  std::string name;  // "aten::addmm"
  Phase phase = Phase::kForward;
  std::string module;  // "encoder.layer.0.output"; empty for the root.
  std::string source;  // "model.py:42"; empty if unknown.
  OpId forward_op;     // For a backward op, the op that it differentiates.

  std::vector<TensorType> arguments;          // The tensors that it was given.
  std::optional<int32_t> unlisted_arguments;  // How many more, of which its file says nothing.

  // What the op is, whatever its sizes. A plan is matched to a running step by this.
  uint64_t signature = 0;

  std::vector<ValueId> inputs;   // Without repeats.
  std::vector<ValueId> outputs;  // The values that it creates or overwrites, in a fixed order.
  std::optional<Shortcut> shortcut;

  // Time that the device spends on it. On a CPU, the time of the call.
  double device_seconds = 0;
  // Time that the host spends between launching the op before and launching this one. On a CPU
  // that is the time outside the call, and the two add up; on a GPU they overlap.
  double host_seconds = 0;
  // The op's time when benchmarked alone; 0 if it was not.
  double alone_seconds = 0;

  // The allocator's count as the op starts, at its highest during the op, and as it returns.
  int64_t start_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t end_bytes = 0;

  const std::vector<ValueId>& rerun_inputs() const { return shortcut ? shortcut->inputs : inputs; }
};

// The names of the ops that stand for a compiled region.
inline constexpr const char* kRegionForward = "lowtide::compiled_forward";
inline constexpr const char* kRegionBackward = "lowtide::compiled_backward";
inline constexpr const char* kRegionInference = "lowtide::compiled_inference";

enum class Paging : uint8_t {
  kNever,
  kIfNeeded,  // Someone has had its address, and may have kept it.
  kFreely,
};

// One version of one storage.
struct Value {
  Kind kind = Kind::kActivation;
  std::string name;  // A parameter's or buffer's, also on its gradient; otherwise empty.
  Dtype dtype;
  std::vector<int64_t> shape;
  int64_t bytes = 0;  // As the allocator rounds it.

  OpId producer;  // None if it was there before the step.
  // The version that `producer` turned into this one, in place. The two share their bytes.
  ValueId overwrites;

  // Where the program itself lets go: from here on only autograd can be holding it.
  OpId released;
  // Where backward has it in hand, in order. Empty if autograd never asked for it.
  std::vector<Span> unpacked;
  // Where plain PyTorch frees it; `released` unless it is saved. A value that is overwritten is
  // released and freed right after the op that does so.
  OpId freed;

  // Autograd saved it with Lowtide, which may evict it from `released` on.
  bool saved = false;
  // Rerunning `producer` on its inputs gives this value again, bit for bit.
  bool recomputable = false;
  // Nothing writes to it unseen, so it may be held or swapped for a rerun to read. A value without
  // this can feed a rerun only by being recomputed itself.
  bool stable = true;
  // Whether it may leave the device between its uses even while the program has it.
  std::optional<Paging> paging;

  // The time of one copy out plus one copy in, if the profile measured them; otherwise 0.
  double swap_seconds = 0;
};

struct Graph {
  std::vector<Op> ops;  // In the order that they ran.
  std::vector<Value> values;

  const Op& operator[](OpId id) const { return ops[static_cast<size_t>(id.index)]; }
  Op& operator[](OpId id) { return ops[static_cast<size_t>(id.index)]; }
  const Value& operator[](ValueId id) const { return values[static_cast<size_t>(id.index)]; }
  Value& operator[](ValueId id) { return values[static_cast<size_t>(id.index)]; }

  OpId end() const { return OpId(std::ssize(ops)); }
};

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_GRAPH_H_
