#include "models/input_spec.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/numbers.h"
#include "base/status.h"
#include "graph/tensor_type.h"

namespace lowtide::core {
namespace {

using c10::ScalarType;

constexpr size_t kMaxDimensions = 64;
// Up to here a double holds every integer.
constexpr double kMaxExactInteger = 0x1p53;

struct RandomType {
  ScalarType type;
  double least = -kMaxExactInteger;  // For integers.
  double most = kMaxExactInteger;

  std::string name() const { return DtypeName(type); }
};

constexpr auto kRandomTypes = std::to_array<RandomType>({
    {ScalarType::Float},
    {ScalarType::Double},
    {ScalarType::Half},
    {ScalarType::BFloat16},
    {ScalarType::ComplexFloat},
    {ScalarType::Long},
    {ScalarType::Int, INT32_MIN, INT32_MAX},
    {ScalarType::Short, INT16_MIN, INT16_MAX},
    {ScalarType::Char, INT8_MIN, INT8_MAX},
    {ScalarType::Byte, 0, UINT8_MAX},
    {ScalarType::Bool, 0, 1},
});

const RandomType* FindDtype(std::string_view text) {
  // As with `dtype=int`, which is what an embedding takes.
  const std::string name = ParseDtype(text == "int" || text == "torch.int" ? "int64" : text).name;
  const auto* const found = std::ranges::find(kRandomTypes, name, &RandomType::name);
  return found == kRandomTypes.end() ? nullptr : found;
}

absl::StatusOr<RandomTensor::Range> ParseRange(const std::string& text, bool integral) {
  const auto read = [&](const std::string& end) -> absl::StatusOr<double> {
    if (!integral) return ParseNumber(end);
    LOWTIDE_ASSIGN_OR_RETURN(const int64_t whole, ParseInteger(end));
    return static_cast<double>(whole);
  };
  const size_t dots = text.find("..");
  RandomTensor::Range range;
  LOWTIDE_ASSIGN_OR_RETURN(range.low, read(text.substr(0, dots)));
  LOWTIDE_ASSIGN_OR_RETURN(range.high, read(text.substr(dots + 2)));
  // "0...5" could end at 5 or at .5.
  if (absl::StrContains(text, "...") || !std::isfinite(range.high - range.low) ||
      range.high < range.low) {
    return absl::InvalidArgumentError("A range is two numbers, the lower first: 0..30000.");
  }
  return range;
}

absl::Status CheckIntegerRange(const RandomTensor::Range& range, const RandomType& dtype) {
  if (range.low < dtype.least || std::max(range.low, range.high - 1) > dtype.most) {
    return absl::InvalidArgumentError(
        absl::StrCat("The range does not fit ", dtype.name(), ". Narrow it."));
  }
  if (range.high == range.low + 1) {
    const auto low = static_cast<int64_t>(range.low);
    return absl::InvalidArgumentError(absl::StrCat("A range leaves out its upper end. Write ", low,
                                                   "..", low + 2, " for both values, or ", low,
                                                   "..", low, " for ", low, " alone."));
  }
  return absl::OkStatus();
}

absl::StatusOr<InputSpec> ParseRandomTensor(std::vector<int64_t> shape, absl::string_view options) {
  if (shape.size() > kMaxDimensions) {
    return absl::InvalidArgumentError(
        absl::StrCat("A tensor has at most ", kMaxDimensions, " dimensions."));
  }
  if (std::ranges::any_of(shape, [](int64_t size) { return size <= 0; })) {
    return absl::InvalidArgumentError("Give each dimension a size of 1 or more.");
  }
  RandomTensor tensor;
  tensor.shape = std::move(shape);
  const RandomType* dtype = nullptr;
  std::string range;
  for (absl::string_view option : absl::StrSplit(options, ':', absl::SkipWhitespace())) {
    option = absl::StripAsciiWhitespace(option);
    if (option == "channels_last" || option == "channels-last") {
      tensor.channels_last = true;
    } else if (absl::StrContains(option, "..") && range.empty()) {
      range = std::string(option);
    } else if (dtype == nullptr && FindDtype(option) != nullptr) {
      dtype = FindDtype(option);
    } else {
      std::string names;
      for (const RandomType& known : kRandomTypes) {
        absl::StrAppend(&names, names.empty() ? "" : ", ", known.name());
      }
      return absl::InvalidArgumentError(absl::StrCat("'", option, "' does not belong there. ",
                                                     "A shape may be followed by one type (", names,
                                                     "), one range (0..100) and channels_last."));
    }
  }
  if (tensor.channels_last && tensor.shape.size() != 4 && tensor.shape.size() != 5) {
    return absl::InvalidArgumentError("channels_last needs four or five dimensions.");
  }
  if (dtype != nullptr) tensor.dtype = dtype->type;
  if (range.empty()) return tensor;
  const bool integral = c10::isIntegralType(tensor.dtype, /*includeBool=*/true);
  LOWTIDE_ASSIGN_OR_RETURN(tensor.range, ParseRange(range, integral));
  if (integral) LOWTIDE_RETURN_IF_ERROR(CheckIntegerRange(*tensor.range, *dtype));
  return tensor;
}

absl::StatusOr<InputSpec> ParsePlain(const std::string& type, const std::string& text) {
  if (type == "int") {
    const absl::StatusOr<std::vector<int64_t>> values = ParseShape(text);
    if (!values.ok()) {
      return absl::InvalidArgumentError(absl::StrCat(
          values.status().message(), " An integer is int:16000, and a list is int:2,3."));
    }
    const bool alone = values->size() == 1 && absl::ascii_isdigit(text.back());
    return alone ? InputSpec(values->front()) : InputSpec(*values);
  }
  if (type == "float") {
    // Not ParseNumber: "inf" is a value here, and "0,5" may be meant as a list.
    if (double value = 0; absl::SimpleAtod(text, &value)) return InputSpec(value);
    return absl::InvalidArgumentError("Write float:0.5, with a point.");
  }
  if (bool value = false; absl::SimpleAtob(text, &value)) return InputSpec(value);
  return absl::InvalidArgumentError("Write bool:true or bool:false.");
}

bool IsBatchFile(const std::filesystem::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  return extension == ".pt" || extension == ".pth" || extension == ".npy";
}

absl::StatusOr<InputSpec> ListBatches(const std::filesystem::path& folder) {
  TensorFiles files;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const bool hidden = entry->path().filename().string().starts_with('.');
    if (!hidden && IsBatchFile(entry->path())) files.paths.push_back(entry->path().string());
  }
  if (error) return absl::InvalidArgumentError(absl::StrCat(error.message(), "."));
  if (files.paths.empty()) {
    return absl::InvalidArgumentError(
        "The folder has no .pt, .pth or .npy file. Save one for each batch in it.");
  }
  // So that batch9 comes before batch10.
  std::ranges::sort(files.paths, [](const std::string& a, const std::string& b) {
    return strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return files;
}

absl::StatusOr<InputSpec> Parse(const std::string& text) {
  if (absl::StartsWithIgnoreCase(text, "str:")) return InputSpec(text.substr(4));
  const std::string lower = Tidy(text);
  if (lower == "none") return InputSpec();
  const std::pair<std::string, std::string> parts = absl::StrSplit(lower, absl::MaxSplits(':', 1));
  const std::string head = Tidy(parts.first);
  if (head == "int" || head == "float" || head == "bool") {
    return ParsePlain(head, Tidy(parts.second));
  }

  std::error_code ignored;
  const bool exists = std::filesystem::exists(text, ignored);
  absl::StatusOr<std::vector<int64_t>> shape = ParseShape(head);
  if (shape.ok()) {
    if (!exists) return ParseRandomTensor(*std::move(shape), parts.second);
    return absl::InvalidArgumentError(
        absl::StrCat("That is both a shape and a path. Write ", text, ":float32 or ./", text, "."));
  }
  if (std::filesystem::is_directory(text, ignored)) return ListBatches(text);
  if (exists) return TensorFiles{{text}};
  if (WithBatch(text, 1) != text) {
    return absl::InvalidArgumentError("Only `lowtide advise` takes a B. Write a number for it.");
  }
  if (head.find_first_of("0123456789([") == 0 && !absl::StrContains(head, '/') &&
      !IsBatchFile(head)) {
    return absl::InvalidArgumentError(
        absl::StrCat("There is no such file, and as a shape, ", shape.status().message()));
  }
  return absl::InvalidArgumentError(
      "It is no shape, and there is no such file. Write a shape (32x3x224x224 or "
      "8x512:int64:0..30000), a path, int:16000, float:0.5, bool:true, str:text or none.");
}

}  // namespace

absl::StatusOr<InputSpec> ParseInputSpec(const std::string& text) {
  absl::StatusOr<InputSpec> spec = Parse(text);
  if (spec.ok()) return spec;
  return absl::InvalidArgumentError(
      absl::StrCat("Cannot use '", text, "' as an input. ", spec.status().message()));
}

std::string WithBatch(const std::string& text, int64_t batch) {
  size_t end = std::min(text.find(':'), text.size());
  size_t begin = 0;
  if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(text.substr(0, end)), "int")) {
    begin = std::min(end + 1, text.size());
    end = text.size();
  }
  const std::string sizes = Tidy(text.substr(begin, end - begin));
  // Each size is a B alone, or has no letter: "2B" is no size, and "b.pt" is a file.
  for (const absl::string_view size : absl::StrSplit(sizes, absl::ByAnyChar("x*,; ()[]"))) {
    if (size != "b" && std::ranges::any_of(size, absl::ascii_isalpha)) return text;
  }
  if (!absl::StrContains(sizes, 'b')) return text;
  return absl::StrCat(text.substr(0, begin),
                      absl::StrReplaceAll(sizes, {{"b", absl::StrCat(batch)}}), text.substr(end));
}

std::string DtypeName(ScalarType dtype) { return ParseDtype(c10::toString(dtype)).name; }

}  // namespace lowtide::core
