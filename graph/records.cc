#include "graph/records.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace lowtide::core {
namespace {

constexpr int kFormatVersion = 1;

absl::Status Refuse(const std::string& path, const std::string& fault, const FileFormat& format) {
  return absl::InvalidArgumentError(absl::StrCat(path, " ", fault, ". Make ", format.one,
                                                 " with `lowtide ", format.command, "`."));
}

absl::Status Foreign(const std::string& path, const FileFormat& format) {
  const bool countable = std::string_view(format.one) != format.name;
  return Refuse(path, absl::StrCat("is not ", countable ? "a " : "", "Lowtide ", format.name),
                format);
}

absl::StatusOr<Json> Parse(const std::string& path, const FileFormat& format) {
  LOWTIDE_ASSIGN_OR_RETURN(const std::string text, ReadJsonText(path));
  const size_t start = text.find_first_not_of(" \t\r\n");
  if (start == std::string::npos) return Refuse(path, "is empty", format);
  if (text[start] != '{') return Foreign(path, format);
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    if (error.byte > text.size()) return DamagedFile(path, "it is cut short", format);
    const auto line = std::ranges::count(std::string_view(text).substr(0, error.byte), '\n') + 1;
    return DamagedFile(path, absl::StrCat("line ", line, " is not valid JSON"), format);
  } catch (const Json::exception&) {
    return DamagedFile(path, "a number is out of range", format);
  }
}

absl::Status CheckHeader(const Json& json, const std::string& path, const FileFormat& format) {
  const auto is = [&json](const FileFormat& what) {
    const auto name = json.find("format");
    return name != json.end() && *name == absl::StrCat("lowtide-", what.name);
  };
  if (!is(format)) {
    for (const FileFormat& other : {kProfileFormat, kPlanFormat, kAdviceFormat}) {
      if (is(other))
        return Refuse(path, absl::StrCat("is ", other.one, ", not ", format.one), format);
    }
    return Foreign(path, format);
  }
  const auto field = json.find("format_version");
  const double version = field != json.end() && field->is_number() ? field->get<double>() : 0;
  if (version > kFormatVersion) {
    return absl::InvalidArgumentError(absl::StrCat(
        path, " is from a newer Lowtide: it has format version ", version, ", and this one reads ",
        kFormatVersion, ". Upgrade Lowtide, or make the ", format.name, " again."));
  }
  if (version != kFormatVersion) {
    return DamagedFile(path, "format_version is not a version", format);
  }
  return absl::OkStatus();
}

}  // namespace

std::string RecordFileText(const OrderedJson& fields, const FileFormat& format) {
  std::string text = absl::StrCat("{\n  \"format\": \"lowtide-", format.name,
                                  "\",\n  \"format_version\": ", kFormatVersion);
  for (const auto& [name, field] : fields.items()) {
    absl::StrAppend(&text, ",\n  \"", name, "\": ");
    if (!field.is_array() || field.empty() || !field[0].is_object()) {
      text += Dump(field);
      continue;
    }
    for (size_t i = 0; i < field.size(); ++i) {
      absl::StrAppend(&text, i == 0 ? "[" : ",", "\n    ", Dump(field[i]));
    }
    text += "\n  ]";
  }
  return text + "\n}\n";
}

absl::Status DamagedFile(const std::string& path, std::string_view fault,
                         const FileFormat& format) {
  return Refuse(path, absl::StrCat("is damaged: ", fault), format);
}

absl::StatusOr<Json> ParseRecordFile(const std::string& path, const FileFormat& format) {
  LOWTIDE_ASSIGN_OR_RETURN(Json json, Parse(path, format));
  LOWTIDE_RETURN_IF_ERROR(CheckHeader(json, path, format));
  return json;
}

}  // namespace lowtide::core
