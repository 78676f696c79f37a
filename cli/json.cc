#include "cli/json.h"

#include <iostream>
#include <nlohmann/json.hpp>

namespace lowtide::core {

using Json = nlohmann::ordered_json;

JsonObject::JsonObject() : json_(std::make_unique<Json>(Json::object())) {}
JsonObject::JsonObject(JsonObject&& other) noexcept = default;
JsonObject& JsonObject::operator=(JsonObject&& other) noexcept = default;
JsonObject::~JsonObject() = default;

void JsonObject::Set(const std::string& key, bool value) { (*json_)[key] = value; }

void JsonObject::Set(const std::string& key, int64_t value) { (*json_)[key] = value; }

void JsonObject::Set(const std::string& key, double value) { (*json_)[key] = value; }

void JsonObject::Set(const std::string& key, const std::string& value) { (*json_)[key] = value; }

void JsonObject::Set(const std::string& key, const std::vector<double>& values) {
  (*json_)[key] = values;
}

void JsonObject::Set(const std::string& key, const std::vector<std::string>& values) {
  (*json_)[key] = values;
}

void JsonObject::Set(const std::string& key, const JsonObject& value) {
  (*json_)[key] = *value.json_;
}

void JsonObject::Set(const std::string& key, const std::vector<JsonObject>& values) {
  Json& array = (*json_)[key] = Json::array();
  for (const JsonObject& value : values) array.push_back(*value.json_);
}

void JsonObject::Print() const {
  std::cout << json_->dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
}

}  // namespace lowtide::core
