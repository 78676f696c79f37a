// A compiled region, followed as one op.
//
// Its kernels are launched raw and its matmuls write into buffers that those reuse, so what the
// dispatcher shows of it means nothing. But the region as a whole says what it reads and writes.
// As an op of its own it is timed, guarded, planned for and rerun like any other.

#ifndef LOWTIDE_RUNTIME_REGION_H_
#define LOWTIDE_RUNTIME_REGION_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace lowtide::core {

struct RegionCall {
  enum class Pass : uint8_t { kForward, kBackward, kInference };
  using Tensors = std::vector<at::Tensor>;

  Pass pass = Pass::kForward;
  // It has custom ops or collectives, which may write to any input, or it cannot be run twice.
  bool foreign = false;
  Tensors inputs;
  Tensors written;
  // Runs the region. A rerun gives it nothing as `written`: it must then work on copies of what
  // those held at first, which it needs only if it is `kept` for one. Backward frees its inputs as
  // it goes, so no one else keeps them.
  std::function<Tensors(Tensors inputs, Tensors written, bool kept)> body;
};

// Where the operators that stand for regions have `written`.
inline constexpr int kRegionWrittenArgument = 2;

void RunRegion(RegionCall region);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_REGION_H_
