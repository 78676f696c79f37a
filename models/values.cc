#include "models/values.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <memory>
#include <random>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "models/input_spec.h"
#include "models/sparse.h"

namespace lowtide::core {
namespace {

using c10::IValue;
using Restore = std::function<IValue()>;

// What a tuple, list, dict or object holds. Empty for anything else.
std::vector<IValue> Parts(const IValue& value, int depth) {
  if (depth > kMaxNesting) {
    throw std::length_error(absl::StrCat("Values are nested more than ", kMaxNesting, " deep."));
  }
  if (value.isTuple()) return value.toTupleRef().elements().vec();
  if (value.isList()) return value.toListRef().vec();
  if (value.isObject()) return value.toObjectRef().slots();
  std::vector<IValue> parts;
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) parts.push_back(entry.value());
  }
  return parts;
}

// Returns a function that makes a value of this kind from its Parts. It does not keep the old ones.
std::function<IValue(std::vector<IValue>)> Builder(const IValue& value) {
  if (value.isTuple()) {
    return [type = value.toTupleRef().type()](std::vector<IValue> parts) {
      return c10::ivalue::Tuple::createNamed(std::move(parts), type);
    };
  }
  if (value.isList()) {
    return [type = value.toList().elementType()](std::vector<IValue> parts) {
      c10::impl::GenericList list(type);
      for (IValue& part : parts) list.push_back(std::move(part));
      return list;
    };
  }
  if (value.isGenericDict()) {
    c10::impl::GenericDict keys = value.toGenericDict().copy();
    for (const auto& entry : keys) entry.setValue(IValue());
    return [keys](std::vector<IValue> parts) {
      c10::impl::GenericDict dict = keys.copy();
      auto part = parts.begin();
      for (const auto& entry : dict) entry.setValue(std::move(*part++));
      return dict;
    };
  }
  return [value](std::vector<IValue> parts) {
    for (size_t i = 0; i < parts.size(); ++i) value.toObject()->setSlot(i, std::move(parts[i]));
    return value;
  };
}

// Returns nothing if no tensor in `value` was replaced.
std::optional<IValue> Map(const IValue& value,
                          const std::function<at::Tensor(const at::Tensor&)>& change, int depth) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    at::Tensor changed = tensor.defined() ? change(tensor) : tensor;
    return changed.is_same(tensor) ? std::nullopt : std::optional<IValue>(std::move(changed));
  }
  std::vector<IValue> parts = Parts(value, depth);
  bool any = false;
  for (IValue& part : parts) {
    if (std::optional<IValue> changed = Map(part, change, depth + 1)) {
      part = *std::move(changed);
      any = true;
    }
  }
  return any ? std::optional(Builder(value)(std::move(parts))) : std::nullopt;
}

IValue MapLeaves(const IValue& value, const std::function<IValue(const IValue&)>& change,
                 int depth) {
  if (!value.isTuple() && !value.isList() && !value.isGenericDict()) return change(value);
  std::vector<IValue> parts = Parts(value, depth);
  for (IValue& part : parts) part = MapLeaves(part, change, depth + 1);
  // A tuple's type lists those of its parts.
  return value.isTuple() ? c10::ivalue::Tuple::create(std::move(parts))
                         : Builder(value)(std::move(parts));
}

std::string Describe(const IValue& value, int depth) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    std::string text = tensor.is_nested() ? "nested" : absl::StrJoin(tensor.sizes(), "x");
    if (text.empty()) text = "()";
    if (tensor.layout() != at::kStrided) absl::StrAppend(&text, ":", c10::str(tensor.layout()));
    if (tensor.scalar_type() == at::kFloat) return text;
    return absl::StrCat(text, ":", DtypeName(tensor.scalar_type()));
  }
  if (value.isNone() || value.isTensor()) return "none";
  if (value.isInt()) return absl::StrCat("int:", value.toInt());
  if (value.isIntList()) return absl::StrCat("int:", absl::StrJoin(value.toIntVector(), ","));
  if (value.isDouble()) return absl::StrCat("float:", value.toDouble());
  if (value.isBool()) return value.toBool() ? "bool:true" : "bool:false";
  if (value.isString()) return absl::StrCat("str:", value.toStringRef());
  if (!value.isTuple() && !value.isList() && !value.isGenericDict()) return value.tagKind();

  constexpr size_t kMaxShown = 8;
  std::vector<std::string> parts;
  for (const IValue& part : Parts(value, depth)) {
    parts.push_back(parts.size() < kMaxShown ? Describe(part, depth + 1) : "...");
    if (parts.size() > kMaxShown) break;
  }
  const std::string inside = absl::StrJoin(parts, ", ");
  if (value.isTuple()) return absl::StrCat("(", inside, ")");
  return value.isList() ? absl::StrCat("[", inside, "]") : absl::StrCat("{", inside, "}");
}

// The memory from a dense tensor's first element to its last, whatever its strides.
at::Tensor Extent(const at::Tensor& tensor) {
  int64_t count = 1;
  for (int64_t i = 0; i < tensor.dim(); ++i) count += (tensor.size(i) - 1) * tensor.stride(i);
  return tensor.detach().as_strided({tensor.numel() == 0 ? 0 : count}, {1});
}

Restore PreserveTensor(const at::Tensor& tensor) {
  // Training changes none of these kinds, and they cannot be copied back.
  if (!tensor.defined() || tensor.is_quantized() || tensor.is_mkldnn() || tensor.is_nested()) {
    return [tensor] { return tensor; };
  }
  if (tensor.layout() != at::kStrided) {
    return [tensor, parts = Preserve(IValue(SparseParts(tensor)), nullptr),
            sizes = tensor.sizes().vec(), coalesced = tensor.is_sparse() && tensor.is_coalesced()] {
      const at::NoGradGuard no_grad;
      return tensor.copy_(MakeSparse(tensor.layout(), parts().toTensorVector(), sizes, coalesced));
    };
  }
  const at::Tensor extent = Extent(tensor);
  auto bytes = std::make_shared<std::vector<std::byte>>(extent.nbytes());
  const at::Tensor copy = at::from_blob(bytes->data(), extent.sizes(), tensor.dtype());
  copy.copy_(extent);
  // A strong reference would keep state that the model has replaced on the device.
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> original(
      tensor.getIntrusivePtr());
  return [bytes, copy, original, sizes = tensor.sizes().vec(), strides = tensor.strides().vec(),
          options = tensor.options()] {
    at::Tensor target(original.lock());
    if (!target.defined() || target.sizes() != sizes || target.strides() != strides) {
      target = at::empty_strided(sizes, strides, options);
    }
    Extent(target).copy_(copy);
    return target;
  };
}

Restore Preserve(const IValue& value, const TensorTest& skip, int depth) {
  if (value.isTensor()) {
    if (skip && skip(value.toTensor())) return [value] { return value; };
    return PreserveTensor(value.toTensor());
  }
  std::vector<Restore> restores;
  for (const IValue& part : Parts(value, depth)) {
    restores.push_back(Preserve(part, skip, depth + 1));
  }
  return [build = Builder(value), restores = std::move(restores)] {
    std::vector<IValue> parts;
    parts.reserve(restores.size());
    for (const Restore& restore : restores) parts.push_back(restore());
    return build(std::move(parts));
  };
}

// The elements in order, as integers of at most 32 bits.
at::Tensor Words(const at::Tensor& tensor) {
  at::Tensor dense = tensor.detach();
  if (dense.is_quantized()) dense = dense.int_repr();
  if (dense.layout() != at::kStrided) dense = dense.to_dense();
  dense = dense.resolve_conj().contiguous();
  dense = dense.as_strided({dense.numel()}, {1});
  const int64_t size = dense.element_size();
  if (size == 1) return dense.view(at::kByte);
  return dense.view(size == 2 ? at::kShort : at::kInt);
}

}  // namespace

IValue MapTensors(const IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  return Map(value, change, 0).value_or(value);
}

IValue MapLeaves(const IValue& value, const std::function<IValue(const IValue&)>& change) {
  return MapLeaves(value, change, 0);
}

std::vector<at::Tensor> TensorsIn(const IValue& value) {
  std::vector<at::Tensor> tensors;
  MapTensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

std::string Describe(const IValue& value) { return Describe(value, 0); }

std::function<IValue()> Preserve(const IValue& value, const TensorTest& skip) {
  return Preserve(value, skip, 0);
}

// A dot product with fixed, random, odd keys, modulo 2^64. A change to one word always shows, and
// any other is missed with a chance below 2^-32.
std::vector<uint64_t> HashTensors(const std::vector<at::Tensor>& tensors) {
  constexpr int64_t kChunk = 1 << 19;
  static const auto* const keys = [] {
    auto* made = new std::vector<uint64_t>(kChunk + 1);
    std::mt19937_64 random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same keys in every run.
    std::ranges::generate(*made, [&] { return random() | 1U; });
    return made;
  }();
  const auto between_chunks = static_cast<int64_t>(keys->back());

  std::vector<uint64_t> hashes;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read.
  at::Tensor device_keys = at::from_blob(const_cast<uint64_t*>(keys->data()), {kChunk}, at::kLong);
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.numel() == 0) {
      hashes.push_back(0);
      continue;
    }
    device_keys = device_keys.to(tensor.device());
    at::Tensor hash = at::zeros({}, device_keys.options()).add_(tensor.numel());
    for (const at::Tensor& chunk : Words(tensor).split(kChunk)) {
      hash.mul_(between_chunks).add_(chunk.mul(device_keys.narrow(0, 0, chunk.numel())).sum());
    }
    hashes.push_back(static_cast<uint64_t>(hash.item<int64_t>()));
  }
  return hashes;
}

}  // namespace lowtide::core
