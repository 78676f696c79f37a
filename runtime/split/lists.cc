#include "runtime/split/lists.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "base/units.h"
#include "runtime/view.h"

namespace lowtide::core {
namespace {

constexpr int64_t kPieces = 32;
// A smaller piece leaves most of a GPU idle, and a larger one is in the way of the copies around
// it.
constexpr int64_t kLeastGpuBytes = 8 * kMiB;
constexpr int64_t kMostBytes = 256 * kMiB;

// PyTorch gives a whole list to one kernel if all its tensors are alike, and otherwise calls the
// single op on each, which can round otherwise. A piece must go the way that the whole would.
enum class Route : uint8_t { kSame, kSlow, kUnknown };

// The arguments that have an entry for each place.
struct Lists {
  explicit Lists(const Call& call) {
    const c10::ArrayRef<c10::IValue> arguments = call.arguments();
    for (size_t index = 0; index < arguments.size(); ++index) {
      const c10::IValue& argument = arguments[index];
      if (argument.isTensorList() && !argument.toListRef().empty()) {
        if (tensors.empty()) size = argument.toListRef().size();
        tensors.push_back(argument.toListRef());
      }
      if (argument.isList() && !argument.toListRef().empty()) {
        even = even && (tensors.empty() || argument.toListRef().size() == size);
      }
    }
  }

  absl::InlinedVector<c10::ArrayRef<c10::IValue>, 6> tensors;
  size_t size = 0;
  bool even = true;
};

Route RouteOf(const Call& call, const Lists& lists) {
  const std::string& name = call.op.handle.schema().name();
  const at::Tensor& first = lists.tensors[0][0].toTensor();
  bool alike = true;
  bool dense = true;
  for (const c10::ArrayRef<c10::IValue> list : lists.tensors) {
    for (size_t place = 0; place < lists.size; ++place) {
      const at::Tensor& tensor = list[place].toTensor();
      const at::Tensor& leader = lists.tensors[0][place].toTensor();
      if (!IsPlain(tensor) || tensor.device() != list[0].toTensor().device())
        return Route::kUnknown;
      dense = dense && tensor.is_non_overlapping_and_dense();
      alike = alike && tensor.dtype() == list[0].toTensor().dtype() && tensor.numel() > 0 &&
              tensor.sizes() == leader.sizes() && tensor.strides() == leader.strides();
    }
  }
  // A CPU has only the slow way, a fused optimizer only the other, and a copy is exact on both.
  if (first.is_cpu() || !name.starts_with("aten::_foreach_") || name.ends_with("copy_")) {
    return Route::kSame;
  }
  return !dense ? Route::kSlow : alike ? Route::kSame : Route::kUnknown;
}

// One kernel would read all before it wrote any, or race.
bool WritesTwice(const Call& call) {
  absl::flat_hash_set<const c10::TensorImpl*> written;
  bool twice = false;
  for (size_t index = 0; index < call.arguments().size(); ++index) {
    if (!call.op.Writes(index, call.arguments())) continue;
    ForEachTensor(call.arguments()[index], [&](const at::Tensor& tensor) {
      twice |= !written.insert(tensor.unsafeGetTensorImpl()).second;
    });
  }
  return twice;
}

c10::IValue Slice(const c10::Argument& formal, const c10::IValue& argument, size_t begin,
                  size_t end) {
  if (formal.name() == "scalars" && argument.isTensor()) {
    return argument.toTensor().slice(0, static_cast<int64_t>(begin), static_cast<int64_t>(end));
  }
  if (!argument.isList() || argument.toListRef().empty()) return argument;
  c10::impl::GenericList piece(argument.toList().elementType());
  piece.reserve(end - begin);
  for (const c10::IValue& entry : argument.toListRef().slice(begin, end - begin)) {
    piece.push_back(entry);
  }
  return piece;
}

}  // namespace

std::vector<size_t> CutList(std::span<const int64_t> bytes, c10::DeviceType device) {
  const int64_t total_bytes = std::reduce(bytes.begin(), bytes.end());
  const int64_t most_bytes =
      std::clamp(total_bytes / kPieces, device == c10::kCPU ? 0 : kLeastGpuBytes, kMostBytes);
  std::vector<size_t> ends;
  int64_t piece_bytes = 0;
  for (size_t place = 0; place < bytes.size(); ++place) {
    if (piece_bytes > 0 && piece_bytes + bytes[place] > most_bytes) {
      ends.push_back(place);
      piece_bytes = 0;
    }
    piece_bytes += bytes[place];
  }
  ends.push_back(bytes.size());
  return ends;
}

void RunInPieces(const Call& call, absl::FunctionRef<void(const Call&)> run) {
  const Lists lists(call);
  if (lists.size < 2 || !lists.even) return run(call);
  const Route route = RouteOf(call, lists);
  if (route == Route::kUnknown || WritesTwice(call)) return run(call);
  std::vector<int64_t> bytes(lists.size);
  for (const c10::ArrayRef<c10::IValue> list : lists.tensors) {
    for (size_t place = 0; place < lists.size; ++place) {
      bytes[place] += static_cast<int64_t>(list[place].toTensor().nbytes());
    }
  }
  const std::vector<size_t> ends = CutList(bytes, lists.tensors[0][0].toTensor().device().type());
  if (ends.size() == 1) return run(call);

  const std::vector<c10::Argument>& formals = call.op.handle.schema().arguments();
  std::vector<c10::List<at::Tensor>> results(call.op.returns);
  size_t begin = 0;
  for (const size_t end : ends) {
    torch::jit::Stack stack;
    for (size_t index = 0; index < formals.size(); ++index) {
      stack.push_back(Slice(formals[index], call.arguments()[index], begin, end));
    }
    // The slow way is the CPU's kernel, which works on any device.
    run({.op = call.op,
         .keys = route == Route::kSlow ? c10::DispatchKeySet(c10::DispatchKey::CPU) : call.keys,
         .stack = stack});
    for (size_t index = 0; index < results.size(); ++index) {
      results[index].append(stack[index].toTensorList());
    }
    begin = end;
  }
  torch::jit::drop(call.stack, formals.size());
  call.stack.insert(call.stack.end(), results.begin(), results.end());
}

}  // namespace lowtide::core
