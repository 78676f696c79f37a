// Reads and writes structs as Lowtide's JSON files, by their VisitFields (see graph/fields.h).

#ifndef LOWTIDE_GRAPH_RECORDS_H_
#define LOWTIDE_GRAPH_RECORDS_H_

#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "graph/fields.h"
#include "graph/files.h"
#include "graph/names.h"
#include "graph/status.h"

namespace lowtide::core {

inline constexpr int kFormatVersion = 1;

struct FileFormat {
  const char* name;     // "profile", which the file gives as "lowtide-profile".
  const char* one;      // "a profile"
  const char* command;  // The one that makes it.
};

inline constexpr FileFormat kProfileFormat = {"profile", "a profile", "profile"};
inline constexpr FileFormat kPlanFormat = {"plan", "a plan", "plan"};
inline constexpr FileFormat kAdviceFormat = {"advice", "advice", "advise"};

struct AnyVisitor {
  void operator()(const char* /*name*/, const auto& /*member*/) const {}
};

template <typename T>
concept Record = requires(T record) { VisitFields(record, AnyVisitor{}); };

// Writes each field of the file, and each record of its lists, on a line of its own.
class RecordWriter {
 public:
  explicit RecordWriter(const FileFormat& format)
      : text_(absl::StrCat("{\n  \"format\": \"lowtide-", format.name,
                           "\",\n  \"format_version\": ", kFormatVersion)) {}

  template <typename T>
  void Line(const char* name, const T& member) {
    absl::StrAppend(&text_, ",\n  \"", name, "\": ");
    Write(member);
  }

  template <typename T>
  void Line(const char* name, const std::optional<T>& member) {
    if (member) Line(name, *member);
  }

  // `extra` may add fields to the record at each index.
  template <Record T>
  void Lines(const char* name, const std::vector<T>& records, auto extra) {
    absl::StrAppend(&text_, ",\n  \"", name, "\": [");
    for (size_t i = 0; i < records.size(); ++i) {
      text_ += i == 0 ? "\n    {" : ",\n    {";
      Fields(records[i]);
      extra(i);
      text_ += '}';
    }
    text_ += records.empty() ? "]" : "\n  ]";
  }

  template <Record T>
  void Line(const char* name, const std::vector<T>& records) {
    Lines(name, records, [](size_t) {});
  }

  void Field(const char* name, const auto& member) {
    absl::StrAppend(&text_, text_.back() == '{' ? "\"" : ", \"", name, "\": ");
    Write(member);
  }

  void Fields(const auto& record) {
    VisitFields(record, [this](const char* name, const auto& member) { Field(name, member); });
  }

  std::string Text() const { return text_ + "\n}\n"; }
  absl::Status Save(const std::string& path) const { return WriteFile(path, Text()); }

 private:
  void Write(bool flag) { text_ += flag ? "true" : "false"; }
  void Write(std::signed_integral auto number) { absl::StrAppend(&text_, number); }
  // As a number, a hash would lose bits in readers that have only doubles.
  void Write(uint64_t hash) { absl::StrAppendFormat(&text_, "\"%016x\"", hash); }

  void Write(std::floating_point auto number) {
    std::array<char, 32> digits{};
    char* const end = std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr;
    text_ += std::isfinite(number) ? std::string(digits.data(), end) : "null";
  }

  void Write(const std::string& text) {
    text_ += nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }

  template <typename Tag>
  void Write(Id<Tag> id) {
    text_ += id ? absl::StrCat(id.index) : "null";
  }

  template <typename Enum>
    requires std::is_enum_v<Enum>
  void Write(Enum word) {
    Write(Name(word));
  }

  template <typename T>
  void Write(const std::optional<T>& member) {
    if (member) {
      Write(*member);
    } else {
      text_ += "null";
    }
  }

  template <typename T>
  void Write(const std::vector<T>& list) {
    text_ += '[';
    for (size_t i = 0; i < list.size(); ++i) {
      if (i > 0) text_ += ", ";
      Write(list[i]);
    }
    text_ += ']';
  }

  void Write(const Record auto& record) {
    text_ += '{';
    Fields(record);
    text_ += '}';
  }

  std::string text_;
};

// Each Read returns whether it worked. After a failure, fault() says where and why.
class RecordReader {
 public:
  using Json = nlohmann::json;

  bool Read(const Json& json, Record auto& record) {
    if (!json.is_object()) return Fail("an object");
    VisitFields(record, [&](const char* name, auto& member) {
      if (!fault_.empty()) return;
      const auto field = json.find(name);
      if (field == json.end() && IsOptional(member)) return;
      if (field == json.end()) fault_ = " is missing";
      if (!fault_.empty() || !Read(*field, member)) fault_ = absl::StrCat(".", name, fault_);
    });
    return fault_.empty();
  }

  std::string fault() const { return fault_.substr(1); }

 private:
  static bool IsOptional(const auto& member) {
    return requires { member.has_value(); };
  }

  bool Fail(const char* expected) {
    fault_ = absl::StrCat(" is not ", expected);
    return false;
  }

  bool Read(const Json& json, bool& flag) {
    if (!json.is_boolean()) return Fail("true or false");
    flag = json.get<bool>();
    return true;
  }

  template <std::floating_point Real>
  bool Read(const Json& json, Real& number) {
    if (!json.is_number()) return Fail("a number");
    number = json.get<Real>();
    return true;
  }

  // Tools that rewrite JSON may spell a whole number 1024.0 or 1e3.
  template <std::signed_integral Integer>
  bool Read(const Json& json, Integer& number) {
    constexpr Integer kMost = std::numeric_limits<Integer>::max();
    if (!json.is_number()) return Fail("a whole number");
    const double rough = json.get<double>();
    if (rough != std::floor(rough)) return Fail("a whole number");
    if (std::abs(rough) > static_cast<double>(kMost)) return Fail("in range");
    number = std::abs(rough) < static_cast<double>(kMost) ? json.get<Integer>()
                                                          : (rough < 0 ? -kMost : kMost);
    return true;
  }

  bool Read(const Json& json, std::string& text) {
    if (!json.is_string()) return Fail("a string");
    text = json.get<std::string>();
    return true;
  }

  bool Read(const Json& json, uint64_t& hash) {
    return (json.is_string() && absl::SimpleHexAtoi(json.get<std::string>(), &hash)) ||
           Fail("a string of up to 16 hex digits");
  }

  template <typename Tag>
  bool Read(const Json& json, Id<Tag>& id) {
    return json.is_null() || (Read(json, id.index) && id) || Fail("an index or null");
  }

  template <typename Enum>
    requires std::is_enum_v<Enum>
  bool Read(const Json& json, Enum& word) {
    if (!json.is_string()) return Fail("a string");
    const absl::StatusOr<Enum> parsed = ParseName<Enum>(json.get<std::string>());
    if (parsed.ok()) {
      word = *parsed;
    } else {
      fault_ = absl::StrCat(": ", parsed.status().message());
      fault_.pop_back();
    }
    return parsed.ok();
  }

  template <typename T>
  bool Read(const Json& json, std::optional<T>& member) {
    return json.is_null() || Read(json, member.emplace());
  }

  template <typename T>
  bool Read(const Json& json, std::vector<T>& list) {
    if (!json.is_array()) return Fail("a list");
    for (const Json& item : json) {
      if (!Read(item, list.emplace_back())) {
        fault_ = absl::StrCat("[", list.size() - 1, "]", fault_);
        return false;
      }
    }
    return true;
  }

  std::string fault_;
};

// The file's JSON, if it has that format and a version that can be read.
absl::StatusOr<nlohmann::json> ParseRecordFile(const std::string& path, const FileFormat& format);

absl::Status DamagedFile(const std::string& path, const std::string& fault,
                         const FileFormat& format);

// `check` says what is wrong with a record whose fields all have the right types.
template <Record T>
absl::StatusOr<T> LoadRecord(const std::string& path, const FileFormat& format,
                             absl::Status (*check)(const T&)) {
  LOWTIDE_ASSIGN_OR_RETURN(const nlohmann::json json, ParseRecordFile(path, format));
  T loaded;
  if (RecordReader reader; !reader.Read(json, loaded)) {
    return DamagedFile(path, reader.fault(), format);
  }
  if (const absl::Status status = check(loaded); !status.ok()) {
    return DamagedFile(path, std::string(status.message()), format);
  }
  return loaded;
}

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_RECORDS_H_
