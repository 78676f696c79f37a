#include "runtime/operands.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "absl/container/flat_hash_map.h"

namespace lowtide::core {
namespace {

// A view of less than this share of its storage is read where it is.
constexpr size_t kSliverDivisor = 8;
// Up to this many operands, a search is faster than a table.
constexpr size_t kMostSearched = 16;

constexpr c10::DispatchKeySet kOpaqueKeys({c10::DispatchKey::Python, c10::DispatchKey::Fake});

c10::Device Complete(c10::Device device) {
  if (!device.is_cuda()) return c10::Device(device.type());
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

bool GathersFew(c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& table = arguments[0].toTensor();
  const at::Tensor& rows = arguments[1].toTensor();
  return IsPlain(table) && IsPlain(rows) && table.dim() > 0 &&
         std::cmp_less(rows.numel() * kSliverDivisor, table.size(0));
}

}  // namespace

Operands::Operands(const Call& call, c10::Device device, bool backward)
    : signature(Signature::Of(call.op, backward)) {
  const c10::ArrayRef<c10::IValue> arguments = call.arguments();
  const auto note = [&](c10::Device used) {
    touches_device |= used == device;
    if (used != device && (used.is_cuda() || (used.is_cpu() && !other_device))) other_device = used;
  };
  absl::flat_hash_map<const c10::StorageImpl*, size_t> places;
  const auto operand_of = [&](const at::Tensor& tensor) -> Operand& {
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    for (Operand& operand : absl::MakeSpan(list).subspan(0, kMostSearched)) {
      if (operand.storage == storage) return operand;
    }
    if (list.size() >= kMostSearched) {
      const auto [found, is_new] = places.try_emplace(storage, list.size());
      if (!is_new) return list[found->second];
    }
    list.emplace_back().tensor = &tensor;
    list.back().storage = storage;
    return list.back();
  };

  bool has_tensors = false;
  for (size_t index = 0; index < arguments.size(); ++index) {
    ForEachTensor(arguments[index], [&](const at::Tensor& tensor) {
      has_tensors = true;
      // Such as a compiler's fake tensor, which runs Python to answer any question.
      if (tensor.key_set().has_any(kOpaqueKeys)) {
        all_plain = false;
        return;
      }
      signature.Add(tensor);
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      const bool plain = IsPlain(tensor);
      all_plain &= plain;
      requires_grad |= tensor.requires_grad();
      note(tensor.device());
      const bool writes = call.op.Writes(index, arguments);
      if (!HasBytesOn(tensor, device)) {
        grows_empty |= writes;
        return;
      }
      Operand& operand = operand_of(tensor);
      operand.written |= writes;
      if (index == 0 && call.op.gathers && GathersFew(arguments)) {
        samples = true;
        return;
      }
      // A recipe needs a tensor even for its shape.
      operand.input |= writes ? call.op.access[index] != OpTraits::Access::kStatistics
                              : !call.op.reads_shapes || c10::GradMode::is_enabled();
      operand.wanted |= !call.op.reads_shapes && !(index == 0 && call.op.fills) &&
                        (!plain || tensor.nbytes() * kSliverDivisor >= tensor.storage().nbytes());
    });
  }
  if (call.op.device_argument < 0) return;
  if (const c10::IValue& named = arguments[call.op.device_argument]; named.isDevice()) {
    if (named.toDevice().is_cuda() && !at::globalContext().hasCUDA()) return;
    note(Complete(named.toDevice()));
  } else if (!has_tensors) {
    note(c10::Device(c10::kCPU));
  }
}

}  // namespace lowtide::core
