// A one-line progress bar for long work.

#ifndef LOWTIDE_REPORT_PROGRESS_H_
#define LOWTIDE_REPORT_PROGRESS_H_

#include <cstdint>
#include <cstdio>
#include <functional>
#include <string>
#include <string_view>

namespace lowtide::core {

// Writes nothing unless `stream` is a terminal, and leaves nothing behind there.
class ProgressBar {
 public:
  explicit ProgressBar(std::string_view label, std::FILE* stream = stderr);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  // Cheap enough to call for each item: it redraws only when the percentage changes.
  void Update(int64_t done, int64_t total);

  // Takes the bar away until the next Update, so that something else can be printed.
  void Clear();

  // Calls Update. It must not outlive the bar.
  std::function<void(int64_t done, int64_t total)> Callback() {
    return [this](int64_t done, int64_t total) { Update(done, total); };
  }

 private:
  void Draw(const std::string& line);

  std::string label_;
  std::FILE* terminal_;  // Null if the stream is not one.
  int shown_percent_ = -1;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_PROGRESS_H_
