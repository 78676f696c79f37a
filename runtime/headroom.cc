#include "runtime/headroom.h"

#include <algorithm>

#include "runtime/output_guess.h"
#include "runtime/region.h"

namespace lowtide::core {
namespace {

// How far a need may be from the guess: for an op that has not run yet, and in a step whose sizes
// follow its data, where one op can be far larger than planned, as an expert's is.
constexpr int64_t kUnknownRatio = 4;
constexpr double kMaxRatio = 64;
constexpr size_t kMaxCalls = 1 << 16;  // Sizes may never repeat.

}  // namespace

void Headroom::BeginStep(bool planned) {
  planned_ = planned;
  erratic_ = false;
  bytes_after_op_.reset();
  unseen_bytes_ = 0;
}

// Scales the guess at the outputs by how the op's last such guess turned out.
std::optional<int64_t> Headroom::Scale(const CallSizes& sizes) const {
  const auto found = ratios_.find(sizes.id.signature);
  if (found == ratios_.end()) return std::nullopt;
  return static_cast<int64_t>(found->second * static_cast<double>(sizes.guess_bytes));
}

Need Headroom::Guess(const Call& call, const CallSizes& sizes) const {
  Need need{sizes.guess_bytes, kUnknownRatio * sizes.guess_bytes};
  if (const auto bytes = Scale(sizes)) {
    // The last call may have been a sum over all dimensions, and this may be over one.
    need = {std::min(*bytes, sizes.guess_bytes), std::max(*bytes * 5 / 4, sizes.guess_bytes)};
  }
  int64_t operand_bytes = sizes.guess_bytes;
  if (call.op.convolves) {
    // Its library may first copy what it reads into another layout, with the channels padded.
    const at::Tensor& input = call.arguments()[0].toTensor();
    operand_bytes = std::max(operand_bytes, input.numel() * input.element_size());
    need.possible_bytes += 2 * operand_bytes;
  }
  if (call.op.convolves || !planned_) need.possible_bytes += backend_.WorkspaceBytes(operand_bytes);
  return need;
}

Need Headroom::Estimate(const Call& call, CallSizes& sizes, std::optional<int64_t> planned_bytes) {
  if (const auto known = by_sizes_.find(sizes.id.sizes); known != by_sizes_.end()) {
    sizes.known_bytes = known->second;
  }
  if (call.op.growth == OpTraits::Growth::kSelection) {
    erratic_ = true;
    const int64_t likely_bytes = sizes.known_bytes.value_or(0);
    return {likely_bytes, std::max(likely_bytes, GuessOutputBytes(call.op, call.arguments()))};
  }
  if (sizes.known_bytes) return {*sizes.known_bytes, *sizes.known_bytes};

  sizes.guess_bytes = GuessOutputBytes(call.op, call.arguments());
  Need need = Guess(call, sizes);
  if (planned_bytes) {
    need.likely_bytes = need.possible_bytes = std::max(*planned_bytes, Scale(sizes).value_or(0));
  }
  sizes.tunes = call.op.region != OpTraits::Region::kNone && backend_.TuningBytes() > 0 &&
                tuned_.insert(call.arguments()[kRegionCodeArgument].toInt()).second;
  if (erratic_ || sizes.tunes) {
    const int64_t expected_bytes = std::max(need.likely_bytes, sizes.guess_bytes);
    need.possible_bytes = std::max(need.possible_bytes, kUnknownRatio * expected_bytes);
  }
  if (sizes.tunes) need.possible_bytes += backend_.TuningBytes();
  return need;
}

void Headroom::Learn(const CallSizes& sizes, int64_t need_bytes) {
  if (sizes.tunes) return;
  if (sizes.known_bytes != need_bytes) {
    if (by_sizes_.size() >= kMaxCalls) by_sizes_.clear();
    by_sizes_[sizes.id.sizes] = need_bytes;
  }
  if (sizes.guess_bytes <= 0) return;
  const double ratio =
      std::min(static_cast<double>(need_bytes) / static_cast<double>(sizes.guess_bytes), kMaxRatio);
  double& known = ratios_[sizes.id.signature];
  // It fades, so that a workspace allocated once is not expected for ever.
  known = std::max(ratio, (known + ratio) / 2);
}

void Headroom::BeforeForwardOp() {
  if (!bytes_after_op_) return;
  unseen_bytes_ = std::max(unseen_bytes_, backend_.AllocatedBytes() - *bytes_after_op_);
}

void Headroom::AfterOp() {
  if (!planned_) bytes_after_op_ = backend_.AllocatedBytes();
}

Need Headroom::Pad(Need need) const {
  if (!planned_) need.possible_bytes += backend_.LibraryBytes() + unseen_bytes_;
  return {need.likely_bytes + backend_.JitterBytes(need.likely_bytes),
          need.possible_bytes + backend_.JitterBytes(need.possible_bytes)};
}

}  // namespace lowtide::core
