#include "graph/tensor_type.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lowtide::core {
namespace {

struct Spellings {
  int bytes = 0;
  std::array<std::string_view, 4> names;  // PyTorch's, the short one if it has one, and others.
};

constexpr auto kDtypes = std::to_array<Spellings>({
    {4, {"float32", "f32", "float", "fp32"}},
    {2, {"bfloat16", "bf16"}},
    {2, {"float16", "f16", "half", "fp16"}},
    {8, {"float64", "f64", "double", "fp64"}},
    {8, {"int64", "i64", "long", "long int"}},
    {4, {"int32", "i32", "int"}},
    {2, {"int16", "short", "i16", "short int"}},
    {1, {"int8", "char", "i8", "signed char"}},
    {1, {"uint8", "u8", "byte", "unsigned char"}},
    {1, {"bool"}},
    {2, {"uint16"}},
    {4, {"uint32"}},
    {8, {"uint64"}},
    {4, {"complex32", "complexhalf"}},
    {8, {"complex64", "complexfloat", "cfloat", "complex<float>"}},
    {16, {"complex128", "complexdouble", "cdouble", "complex<double>"}},
    {1, {"qint8"}},
    {1, {"quint8"}},
    {4, {"qint32"}},
    {1, {"float8_e4m3fn"}},
    {1, {"float8_e4m3fnuz"}},
    {1, {"float8_e5m2"}},
    {1, {"float8_e5m2fnuz"}},
    {1, {"float8_e8m0fnu"}},
    {1, {"float4_e2m1fn_x2"}},
});

const Spellings* FindSpellings(std::string_view name) {
  const auto* const found = std::ranges::find_if(
      kDtypes, [name](const Spellings& known) { return std::ranges::count(known.names, name); });
  return name.empty() || found == kDtypes.end() ? nullptr : found;
}

}  // namespace

Dtype ParseDtype(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(text);
  const std::string_view name = absl::StripPrefix(absl::StripPrefix(lower, "torch."), "c10::");
  const Spellings* known = FindSpellings(name);
  return known ? Dtype{std::string(known->names[0]), known->bytes} : Dtype{std::string(text)};
}

std::string ShortName(const Dtype& dtype) {
  const Spellings* known = FindSpellings(dtype.name);
  return known && !known->names[1].empty() ? std::string(known->names[1]) : dtype.name;
}

double Product(std::span<const int64_t> sizes) {
  double product = 1;
  for (const int64_t size : sizes) product *= static_cast<double>(size);
  return product;
}

std::string TypeText(const TensorType& type) {
  return absl::StrCat(ShortName(type.dtype), "[", absl::StrJoin(type.shape, ","), "]");
}

std::optional<TensorType> ParseTensorType(std::string_view text) {
  const size_t open = text.find('[');
  const size_t close = text.find(']');
  if (open == 0 || close == std::string_view::npos || open > close) return std::nullopt;
  TensorType type{.dtype = ParseDtype(text.substr(0, open)), .shape = {}};
  for (const std::string_view size :
       absl::StrSplit(text.substr(open + 1, close - open - 1), ',', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(size, &type.shape.emplace_back()) || type.shape.back() < 0) {
      return std::nullopt;
    }
  }
  return type;
}

}  // namespace lowtide::core
