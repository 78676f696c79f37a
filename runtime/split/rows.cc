#include "runtime/split/rows.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/threshold.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <sstream>

#include "absl/container/flat_hash_map.h"
#include "base/units.h"
#include "runtime/hash.h"
#include "runtime/rerun/settings.h"

namespace lowtide::core {
namespace {

constexpr int64_t kRowPieces = 32;
constexpr int64_t kMostPieceBytes = 512 * kMiB;
// Some kernels add in another order where a row begins off a boundary of 16 bytes.
constexpr int64_t kAlignedRows = 16;
// The most that a library asks of an address.
constexpr int64_t kAlignmentBytes = 256;
// Lengths that vary without end must not fill the memory with verdicts.
constexpr size_t kMostVerdicts = 4096;
// Of each shape of piece. Another order of adding changes about one in sqrt(n) of the cancelling
// sums of n terms.
constexpr int64_t kEnoughCompared = 4096;
constexpr int64_t kMostRounds = 16;

bool IsShared(const c10::Argument& formal, const at::Tensor& tensor) {
  return tensor.dim() < 2 || formal.name() == "weight" || formal.name() == "bias" ||
         (formal.name() == "mat2" && tensor.dim() == 2);
}

bool HasTensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

int64_t Misalignment(const at::Tensor& tensor) {
  return tensor.storage_offset() % (kAlignmentBytes / static_cast<int64_t>(tensor.itemsize()));
}

// Kernels add in float32, so a 16-bit result nearly always hides the order in which they do. Here a
// third of the numbers are 1 or -1 and the rest are tiny: where the large terms cancel, the result
// is made of what rounding has left of the small ones. All in place, for want of memory.
void DrawCancelling(at::Tensor& numbers, const at::Generator& generator) {
  constexpr double kTiny = 0x1p-18;  // Float16 still has six bits there.
  numbers.normal_(0, kTiny, generator);
  at::threshold_(numbers, -kTiny, -1).neg_();
  at::threshold_(numbers, -kTiny, -1);
}

// The program's own numbers might add up alike in any order, as zeros do.
at::Tensor Twin(const at::Tensor& tensor, absl::FunctionRef<void(at::Tensor&)> draw) {
  const int64_t offset = Misalignment(tensor);
  const auto length = static_cast<int64_t>(
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1, offset));
  at::Tensor numbers = at::empty({length}, tensor.options());
  draw(numbers);
  return numbers.as_strided(tensor.sizes(), tensor.strides(), offset);
}

bool SameBits(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& tensor) {
    return tensor.contiguous().view(-1).view(at::kByte);
  };
  return a.sizes() == b.sizes() && !bytes(a).ne(bytes(b)).any().item<bool>();
}

}  // namespace

int64_t RowsPerPiece(int64_t rows, int64_t bytes) {
  const int64_t pieces = std::max(kRowPieces, bytes / kMostPieceBytes);
  return std::max<int64_t>(rows / pieces / kAlignedRows, 1) * kAlignedRows;
}

std::optional<RowSplit> RowSplit::Of(const Call& call) {
  if (call.op.rows == OpTraits::Rows::kNone) return std::nullopt;
  const std::vector<c10::Argument>& formals = call.op.handle.schema().arguments();
  const c10::ArrayRef<c10::IValue> arguments = call.arguments();
  RowSplit split(call);
  const at::Tensor* largest = nullptr;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::IValue& argument = arguments[index];
    if (formals[index].name() == "dropout_p" && argument.toDouble() != 0) return std::nullopt;
    if (HasTensor(argument) && !IsPlain(argument.toTensor())) return std::nullopt;
    split.cut_.push_back(HasTensor(argument) && !IsShared(formals[index], argument.toTensor()));
    if (split.cut_.back() &&
        (largest == nullptr || argument.toTensor().numel() > largest->numel())) {
      largest = &argument.toTensor();
    }
  }
  if (largest == nullptr) return std::nullopt;
  const bool leading = call.op.rows == OpTraits::Rows::kLeading;
  while (leading && largest->size(split.dim_) == 1 && split.dim_ + 2 < largest->dim()) ++split.dim_;
  split.device_ = largest->device();
  split.rows_ = largest->size(split.dim_);
  split.piece_rows_ = split.rows_ < 2 * kAlignedRows
                          ? 1
                          : RowsPerPiece(split.rows_, static_cast<int64_t>(largest->nbytes()));
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!split.cut_[index]) continue;
    const at::Tensor& tensor = arguments[index].toTensor();  // It may be broadcast.
    split.cut_[index] = tensor.dim() > split.dim_ && tensor.size(split.dim_) == split.rows_;
  }
  return split.rows_ > 1 ? std::optional(std::move(split)) : std::nullopt;
}

bool RowSplit::Cuts(const c10::StorageImpl& storage) const {
  for (size_t index = 0; index < cut_.size(); ++index) {
    if (cut_[index] &&
        call_->arguments()[index].toTensor().storage().unsafeGetStorageImpl() == &storage) {
      return true;
    }
  }
  return false;
}

uint64_t RowSplit::Key() const {
  std::ostringstream text;
  for (const c10::IValue& argument : call_->arguments()) {
    if (!argument.isTensor()) text << argument;
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      text << tensor.device() << tensor.dtype() << tensor.sizes() << tensor.strides()
           << Misalignment(tensor);
    });
    text << ';';
  }
  return Mix(call_->op.name_hash, text.str());
}

bool RowSplit::Holds(absl::FunctionRef<void(absl::FunctionRef<void()>)> trial) {
  struct Verdict {
    Settings settings;
    bool tried = false;
    std::optional<Layouts> layouts = std::nullopt;
  };
  // Each thread has its own choices of cuDNN's kernels.
  thread_local absl::flat_hash_map<uint64_t, Verdict> verdicts;
  if (verdicts.size() >= kMostVerdicts) verdicts.clear();
  const Settings settings({.device = device_.type()});
  const auto [found, is_new] = verdicts.try_emplace(Key(), Verdict{settings});
  Verdict& verdict = found->second;
  if (is_new || !verdict.settings.AgreeWith(settings)) {
    verdict = {settings};
    return false;
  }
  if (!verdict.tried) {
    trial([&] {
      verdict.tried = true;
      verdict.layouts = Try();
    });
  }
  if (verdict.layouts) layouts_ = *verdict.layouts;
  return verdict.layouts.has_value();
}

void RowSplit::ForEachPiece(c10::ArrayRef<c10::IValue> arguments, Take take) const {
  for (int64_t begin = 0; begin < rows_; begin += piece_rows_) {
    torch::jit::Stack stack = arguments.vec();
    for (size_t index = 0; index < stack.size(); ++index) {
      if (!cut_[index]) continue;
      stack[index] = stack[index].toTensor().slice(dim_, begin, begin + piece_rows_).clone();
    }
    Call{.op = call_->op, .keys = call_->keys, .stack = stack}.Run();
    take(begin, stack);
  }
}

std::optional<RowSplit::Layouts> RowSplit::Compare(Draw draw) const {
  torch::jit::Stack twins = call_->arguments().vec();
  for (c10::IValue& twin : twins) {
    if (HasTensor(twin) && twin.toTensor().is_floating_point() &&
        twin.toTensor().device() == device_) {
      twin = Twin(twin.toTensor(), draw);
    }
  }
  torch::jit::Stack whole = twins;
  Call{.op = call_->op, .keys = call_->keys, .stack = whole}.Run();

  Layouts layouts(whole.size());
  for (size_t index = 0; index < whole.size(); ++index) {
    if (!HasTensor(whole[index])) continue;
    const at::Tensor& result = whole[index].toTensor();
    // Integers are attention's seeds, which are unused without dropout.
    if (!result.is_floating_point() || result.numel() == 0) continue;
    if (result.dim() <= dim_ || result.size(dim_) != rows_)
      return std::nullopt;  // A sum over rows.
    layouts[index].emplace(result);
  }
  bool same = true;
  ForEachPiece(twins, [&](int64_t begin, const torch::jit::Stack& results) {
    for (size_t index = 0; same && index < whole.size(); ++index) {
      same = !layouts[index] ||
             SameBits(whole[index].toTensor().slice(dim_, begin, begin + piece_rows_),
                      results[index].toTensor());
    }
  });
  return same ? std::optional(std::move(layouts)) : std::nullopt;
}

// A shorter last piece may have a kernel of its own, for which only its own results speak.
int64_t RowSplit::FewestCompared(const Layouts& layouts) const {
  int64_t per_row = 0;
  for (const std::optional<View>& layout : layouts) {
    if (layout) per_row += c10::multiply_integers(layout->sizes) / rows_;
  }
  const int64_t left_over = rows_ % piece_rows_;
  return per_row * (left_over > 0 ? left_over : rows_);
}

std::optional<RowSplit::Layouts> RowSplit::Try() const try {
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const at::Generator generator = at::globalContext().defaultGenerator(device_).clone();
  const auto uniform = [&](at::Tensor& numbers) { numbers.uniform_(-1, 1, generator); };
  const auto cancelling = [&](at::Tensor& numbers) { DrawCancelling(numbers, generator); };
  for (int64_t round = 1;; ++round) {
    std::optional<Layouts> layouts = Compare(uniform);
    if (!layouts) return std::nullopt;
    const int64_t compared = FewestCompared(*layouts);
    if (kMostRounds * compared < kEnoughCompared || !Compare(cancelling)) return std::nullopt;
    if (round * compared >= kEnoughCompared) return layouts;
  }
} catch (const c10::Error&) {  // Its rows are not apart, or there is no memory for a trial.
  return std::nullopt;
}

void RowSplit::Run() const {
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  torch::jit::Stack whole(layouts_.size());
  ForEachPiece(call_->arguments(), [&](int64_t begin, const torch::jit::Stack& results) {
    for (size_t index = 0; index < whole.size(); ++index) {
      const std::optional<View>& layout = layouts_[index];
      if (begin == 0) {
        whole[index] = layout ? at::empty_strided(layout->sizes, layout->strides,
                                                  at::TensorOptions(device_).dtype(layout->dtype))
                              : results[index];
      }
      if (!layout) continue;
      whole[index]
          .toTensor()
          .slice(dim_, begin, begin + piece_rows_)
          .copy_(results[index].toTensor());
    }
  });
  torch::jit::drop(call_->stack, cut_.size());
  call_->stack.insert(call_->stack.end(), whole.begin(), whole.end());
}

}  // namespace lowtide::core
