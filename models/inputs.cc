#include "models/inputs.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/units.h"
#include "models/file_kind.h"
#include "models/saved_tensors.h"
#include "models/values.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

using c10::IValue;

constexpr int64_t kMaxBatchFileBytes = 64 * kGiB;

// A double, so that no shape overflows.
double Bytes(const std::vector<int64_t>& shape, c10::ScalarType dtype) {
  auto bytes = static_cast<double>(c10::elementSize(dtype));
  for (const int64_t size : shape) bytes *= static_cast<double>(size);
  return bytes;
}

absl::StatusOr<IValue> Draw(const RandomTensor& spec, c10::Device device) {
  if (const int64_t capacity = CapacityBytes(device);
      Bytes(spec.shape, spec.dtype) > static_cast<double>(capacity)) {
    return absl::InvalidArgumentError(absl::StrCat("An input of ", absl::StrJoin(spec.shape, "x"),
                                                   " is larger than the device's ",
                                                   FormatBytes(capacity), ". Check the shape."));
  }
  auto format = at::MemoryFormat::Contiguous;
  if (spec.channels_last) {
    format =
        spec.shape.size() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
  }
  const at::Tensor tensor = at::empty(spec.shape, at::device(device).dtype(spec.dtype), format);
  const bool integral = c10::isIntegralType(spec.dtype, /*includeBool=*/true);
  if (!spec.range) return integral ? tensor.random_(0, 2) : tensor.normal_();
  const auto [low, high] = *spec.range;
  if (low == high) return tensor.fill_(low);
  return integral ? tensor.random_(static_cast<int64_t>(low), static_cast<int64_t>(high))
                  : tensor.uniform_(low, high);
}

// What stands between `open` and `close` after `key` in a .npy header.
std::string HeaderField(const std::string& header, const std::string& key, char open, char close) {
  const size_t name = header.find(key);
  if (name == std::string::npos) return "";
  const size_t begin = header.find(open, header.find(':', name));
  if (begin == std::string::npos) return "";
  return header.substr(begin + 1, header.find(close, begin + 1) - begin - 1);
}

struct NumpyHeader {
  c10::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;
  bool fortran = false;
  int64_t bytes = 0;  // Where the elements start.
};

absl::StatusOr<NumpyHeader> ReadNumpyHeader(const std::string& path, int64_t file_bytes) {
  constexpr std::array<std::pair<const char*, c10::ScalarType>, 10> kTypes = {{
      {"<f4", at::kFloat},
      {"<f8", at::kDouble},
      {"<f2", at::kHalf},
      {"<c8", at::kComplexFloat},
      {"<i8", at::kLong},
      {"<i4", at::kInt},
      {"<i2", at::kShort},
      {"|i1", at::kChar},
      {"|u1", at::kByte},
      {"|b1", at::kBool},
  }};
  std::ifstream file(path, std::ios::binary);
  std::string header;
  // Six bytes of magic and two of version; the header's length then takes two or four.
  constexpr int kVersionOffset = 6;
  const int version = file.seekg(kVersionOffset).get();
  file.ignore(version == 1 ? 3 : 5);
  if (!std::getline(file, header)) return Damaged(path);

  const std::string descr = HeaderField(header, "descr", '\'', '\'');
  const auto* type = std::ranges::find_if(kTypes, [&](auto known) { return descr == known.first; });
  if (type == kTypes.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, " holds the NumPy type '", descr,
                     "', which is no tensor's. Convert it with astype, to float32 or int64."));
  }
  std::vector<int64_t> shape;
  for (const absl::string_view size :
       absl::StrSplit(HeaderField(header, "shape", '(', ')'), ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back()) || shape.back() < 0) return Damaged(path);
  }
  const int64_t bytes = file.tellg();
  if (Bytes(shape, type->second) != static_cast<double>(file_bytes - bytes)) return Damaged(path);
  const bool fortran = absl::StrContains(HeaderField(header, "fortran_order", ':', ','), "True");
  return NumpyHeader{type->second, std::move(shape), fortran, bytes};
}

absl::StatusOr<IValue> ReadNumpy(const std::string& path, NumpyHeader header) {
  if (header.fortran) std::ranges::reverse(header.shape);
  at::Tensor tensor = at::empty(header.shape, header.dtype);
  std::ifstream file(path, std::ios::binary);
  file.seekg(header.bytes);
  file.read(static_cast<char*>(tensor.data_ptr()), static_cast<std::streamsize>(tensor.nbytes()));
  if (!file) return Damaged(path);
  if (!header.fortran) return tensor;
  std::vector<int64_t> order;
  for (int64_t i = tensor.dim() - 1; i >= 0; --i) order.push_back(i);
  return tensor.permute(order).contiguous();
}

// Gives no header for a file from torch.save.
absl::StatusOr<std::optional<NumpyHeader>> Inspect(const std::string& path) {
  LOWTIDE_ASSIGN_OR_RETURN(const FileKind kind, IdentifyFile(path));
  if (kind != FileKind::kNumpy && kind != FileKind::kTensors) {
    return absl::InvalidArgumentError(absl::StrCat(
        path, " is not a file of tensors. Write it with numpy.save, or with torch.save from ",
        "PyTorch 1.6 or later."));
  }
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path));
  if (bytes > kMaxBatchFileBytes) {
    return absl::InvalidArgumentError(absl::StrCat(path, " is over the limit of ",
                                                   FormatBytes(kMaxBatchFileBytes),
                                                   ". Split it into a folder of batches."));
  }
  if (kind == FileKind::kTensors) return std::nullopt;
  return ReadNumpyHeader(path, bytes);
}

absl::StatusOr<IValue> Read(const std::string& path, c10::Device device) {
  LOWTIDE_ASSIGN_OR_RETURN(const std::optional<NumpyHeader> numpy, Inspect(path));
  LOWTIDE_ASSIGN_OR_RETURN(const IValue value,
                           numpy ? ReadNumpy(path, *numpy) : ReadSavedTensors(path));
  return MapTensors(value, [device](const at::Tensor& tensor) {
    // A saved slice brings the whole of its storage, which should not count against the budget.
    const bool slice =
        tensor.has_storage() && !tensor.is_nested() && tensor.storage().nbytes() > tensor.nbytes();
    return tensor.detach().to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/slice);
  });
}

// As a DataLoader yields a batch.
bool IsListOfParts(const IValue& value) {
  if (!value.isList() || value.toListRef().empty()) return false;
  const IValue& first = value.toListRef().front();
  return first.isTensor() || first.isGenericDict();
}

struct Maker {
  int64_t batch;
  c10::Device device;

  absl::StatusOr<IValue> operator()(std::monostate /*none*/) const { return IValue(); }
  absl::StatusOr<IValue> operator()(const RandomTensor& spec) const { return Draw(spec, device); }
  absl::StatusOr<IValue> operator()(const TensorFiles& files) const {
    return Read(files.paths[static_cast<size_t>(batch) % files.paths.size()], device);
  }
  absl::StatusOr<IValue> operator()(const auto& plain) const { return IValue(plain); }
};

}  // namespace

absl::StatusOr<std::vector<IValue>> MakeInputs(const std::vector<InputSpec>& specs, int64_t batch,
                                               c10::Device device) {
  std::vector<IValue> inputs;
  for (const InputSpec& spec : specs) {
    LOWTIDE_ASSIGN_OR_RETURN(IValue value, std::visit(Maker{batch, device}, spec));
    if (value.isTuple()) {
      for (const IValue& part : value.toTupleRef().elements()) inputs.push_back(part);
    } else if (specs.size() == 1 && IsListOfParts(value)) {
      inputs = value.toListRef().vec();
    } else {
      inputs.push_back(std::move(value));
    }
  }
  return inputs;
}

absl::Status CheckBatchFile(const std::string& path) { return Inspect(path).status(); }

}  // namespace lowtide::core
