// Runs an op whose operands are on the host a few rows at a time, through temporaries on the
// device.
//
// This is for kernels that read their operands many times. A pointwise kernel reads the host's
// memory once, and so at the link's speed as it is.
//
// A library may choose another kernel for another shape. So the second time that a call comes, it
// is made both ways on random numbers, and it is split from then on only if the bits agree. A call
// with too few floating-point results to show that runs whole.

#ifndef LOWTIDE_RUNTIME_SPLIT_ROWS_H_
#define LOWTIDE_RUNTIME_SPLIT_ROWS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/hooks/dispatcher.h"
#include "runtime/view.h"

namespace lowtide::core {

// How many of `rows`, which come to `bytes`, a piece has. Each piece is aligned as the whole is.
int64_t RowsPerPiece(int64_t rows, int64_t bytes);

class RowSplit {
 public:
  // None unless the call has rows, and enough of them.
  static std::optional<RowSplit> Of(const Call& call);

  bool Cuts(const c10::StorageImpl& storage) const;
  // Whether its bits are known to be those of the whole call. `trial` may run the function that
  // finds out, which takes as much memory again as the call.
  bool Holds(absl::FunctionRef<void(absl::FunctionRef<void()>)> trial);
  // Leaves the results on the call's stack. Only if it holds.
  void Run() const;

 private:
  using Layouts = std::vector<std::optional<View>>;  // Of the results that have rows.
  using Take = absl::FunctionRef<void(int64_t begin, const torch::jit::Stack& results)>;
  using Draw = absl::FunctionRef<void(at::Tensor& numbers)>;

  explicit RowSplit(const Call& call) : call_(&call) {}
  uint64_t Key() const;
  void ForEachPiece(c10::ArrayRef<c10::IValue> arguments, Take take) const;
  std::optional<Layouts> Compare(Draw draw) const;
  int64_t FewestCompared(const Layouts& layouts) const;
  std::optional<Layouts> Try() const;

  const Call* call_;
  std::vector<bool> cut_;  // For each argument.
  c10::Device device_ = c10::kCPU;
  int64_t dim_ = 0;
  int64_t rows_ = 0;
  int64_t piece_rows_ = 0;
  Layouts layouts_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_SPLIT_ROWS_H_
