// Reads and writes structs as Lowtide's JSON files, by their VisitFields (see graph/fields.h).

#ifndef LOWTIDE_GRAPH_RECORDS_H_
#define LOWTIDE_GRAPH_RECORDS_H_

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "base/status.h"
#include "graph/fields.h"
#include "graph/names.h"

namespace lowtide::core {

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

template <typename T>
concept Optional = requires(T member) { member.has_value(); };

template <typename T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;

// Thrown while a file is read: ".ops[12].inputs[0] is not an index or null".
struct FieldFault {
  std::string text;
};

// Runs `read`, and puts `place` in front of its fault.
void Within(const auto& place, const auto& read) {
  try {
    read();
  } catch (const FieldFault& fault) {
    throw FieldFault{place() + fault.text};
  } catch (const Json::exception& error) {
    const std::string what = error.what();  // It starts with the library's code for it.
    throw FieldFault{place() + ":" + what.substr(what.find(' '))};
  }
}

template <typename Tag>
void to_json(OrderedJson& json, Id<Tag> id) {
  if (id) json = id.index;
}

template <typename Tag>
void from_json(const Json& json, Id<Tag>& id) {
  if (json.is_null()) return;
  if (json < 0 || json > INT32_MAX || json != json.get_to(id.index)) {
    throw FieldFault{" is not an index or null"};
  }
}

inline void to_json(OrderedJson& json, const Dtype& dtype) { json = ShortName(dtype); }
inline void from_json(const Json& json, Dtype& dtype) {
  dtype = ParseDtype(json.get<std::string>());
}

template <typename T>
OrderedJson FieldToJson(const T& member) {
  if constexpr (Optional<T>) {
    return member ? FieldToJson(*member) : nullptr;
  } else if constexpr (std::is_enum_v<T>) {
    return Name(member);
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    // As a number, a hash would lose bits in readers that have only doubles.
    return absl::StrFormat("%016x", member);
  } else {
    return member;
  }
}

template <typename T>
void ReadField(const Json& json, T& member) {
  if constexpr (Optional<T>) {
    if (!json.is_null()) ReadField(json, member.emplace());
  } else if constexpr (std::is_enum_v<T>) {
    const absl::StatusOr<T> word = ParseName<T>(json.get<std::string>());
    if (!word.ok()) throw FieldFault{absl::StrCat(": ", word.status().message())};
    member = *word;
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    if (!absl::SimpleHexAtoi(json.get<std::string>(), &member)) throw FieldFault{" is not a hash"};
  } else if constexpr (List<T>) {
    for (const Json& item : json.get_ref<const Json::array_t&>()) {
      Within([&] { return absl::StrCat("[", member.size() - 1, "]"); },
             [&] { ReadField(item, member.emplace_back()); });
    }
  } else if constexpr (std::signed_integral<T>) {
    // The library would round, and wrap around. Other tools may spell a whole number 1024.0.
    if (json != json.get_to(member)) throw FieldFault{" is not a whole number in range"};
  } else {
    json.get_to(member);
  }
}

// With the header, and with each field, and each record of a list, on a line of its own.
std::string RecordFileText(const OrderedJson& fields, const FileFormat& format);

// The file's JSON, if it has that format and a version that can be read.
absl::StatusOr<Json> ParseRecordFile(const std::string& path, const FileFormat& format);

absl::Status DamagedFile(const std::string& path, std::string_view fault, const FileFormat& format);

// `check` says what is wrong with a record whose fields all have the right types. `migrate` brings
// an earlier release's file up to date.
template <Record T>
absl::StatusOr<T> LoadRecord(const std::string& path, const FileFormat& format,
                             absl::Status (*check)(const T&), void (*migrate)(Json&) = nullptr) {
  LOWTIDE_ASSIGN_OR_RETURN(Json json, ParseRecordFile(path, format));
  T loaded;
  try {
    if (migrate != nullptr) migrate(json);
    json.get_to(loaded);
  } catch (const FieldFault& fault) {
    return DamagedFile(path, absl::StripSuffix(fault.text.substr(1), "."), format);
  }
  const absl::Status status = check(loaded);
  if (!status.ok()) return DamagedFile(path, status.message(), format);
  return loaded;
}

}  // namespace lowtide::core

template <lowtide::core::Record T>
struct nlohmann::adl_serializer<T> {
  static void to_json(ordered_json& json, const T& record) {
    VisitFields(record, [&](const char* name, const auto& member) {
      json[name] = lowtide::core::FieldToJson(member);
    });
  }

  static void from_json(const json& json, T& record) {
    VisitFields(record, [&]<typename Member>(const char* name, Member& member) {
      if (lowtide::core::Optional<Member> && !json.contains(name)) return;
      lowtide::core::Within([name] { return absl::StrCat(".", name); },
                            [&] { lowtide::core::ReadField(json.at(name), member); });
    });
  }
};

#endif  // LOWTIDE_GRAPH_RECORDS_H_
