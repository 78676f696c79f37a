// The object that a command prints for --json.

#ifndef LOWTIDE_CLI_JSON_H_
#define LOWTIDE_CLI_JSON_H_

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace lowtide::core {

// Keeps the JSON library, which is slow to compile, out of the commands' files. Keys stay in the
// order that they are set. A number that is not finite becomes null.
class JsonObject {
 public:
  JsonObject();
  JsonObject(JsonObject&& other) noexcept;
  JsonObject& operator=(JsonObject&& other) noexcept;
  ~JsonObject();

  void Set(const std::string& key, bool value);
  void Set(const std::string& key, int64_t value);
  void Set(const std::string& key, double value);
  void Set(const std::string& key, const std::string& value);
  void Set(const std::string& key, const char* value) { Set(key, std::string(value)); }
  void Set(const std::string& key, const std::vector<double>& values);
  void Set(const std::string& key, const std::vector<std::string>& values);
  void Set(const std::string& key, const JsonObject& value);
  void Set(const std::string& key, const std::vector<JsonObject>& values);

  // On stdout, with a newline.
  void Print() const;

 private:
  std::unique_ptr<nlohmann::ordered_json> json_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_CLI_JSON_H_
