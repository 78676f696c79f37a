// The settings that choose an op's kernel, or its result's type. A `with` block in the program may
// have changed them for forward alone.

#ifndef LOWTIDE_RUNTIME_RERUN_SETTINGS_H_
#define LOWTIDE_RUNTIME_RERUN_SETTINGS_H_

#include <c10/core/Device.h>

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

namespace lowtide::core {

class Settings {
 public:
  // Which of them a call can depend on.
  struct Scope {
    c10::DeviceType device = c10::kCPU;
    bool libraries = true;      // It may call a matmul, convolution or attention library.
    bool default_dtype = true;  // None of its tensors says which floating type it makes.
  };

  // Reads them, as they are on this thread.
  explicit Settings(Scope scope);

  // Whether `wider` has the same values for all that this has.
  bool AgreeWith(const Settings& wider) const;

  // Puts them in force for its own life, and then leaves all exactly as it was. Most are the whole
  // process's, so other threads see that.
  class InForce {
   public:
    explicit InForce(const Settings& settings);
    InForce(const InForce&) = delete;
    InForce& operator=(const InForce&) = delete;
    ~InForce();

   private:
    std::vector<std::function<void()>> undo_;
  };

 private:
  static constexpr int16_t kUnread = -1;
  std::array<int16_t, 28> values_{};
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_RERUN_SETTINGS_H_
