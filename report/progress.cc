#include "report/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

constexpr size_t kBarWidth = 30;

bool CanRedraw(std::FILE* stream) {
  const char* term = std::getenv("TERM");  // NOLINT(concurrency-mt-unsafe): nothing here sets it.
  return isatty(fileno(stream)) == 1 && (term == nullptr || std::string_view(term) != "dumb");
}

size_t Columns(std::FILE* terminal) {
  winsize size{};
  return ioctl(fileno(terminal), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string_view label, std::FILE* stream)
    : label_(Printable(label)), terminal_(CanRedraw(stream) ? stream : nullptr) {}

void ProgressBar::Update(int64_t done, int64_t total) {
  if (terminal_ == nullptr || total <= 0) return;
  done = std::clamp<int64_t>(done, 0, total);
  const auto percent =
      static_cast<int>(100 * static_cast<double>(done) / static_cast<double>(total));
  if (percent == shown_percent_) return;
  shown_percent_ = percent;
  const size_t filled = kBarWidth * static_cast<size_t>(percent) / 100;
  const std::string line =
      absl::StrFormat("%s %3d%% [%s%s]", label_, percent, std::string(filled, '#'),
                      std::string(kBarWidth - filled, '.'));
  // A line that wraps could not be drawn over.
  Draw(line.substr(0, Columns(terminal_) - 1));
}

void ProgressBar::Clear() {
  if (shown_percent_ < 0) return;
  shown_percent_ = -1;
  Draw("");
}

void ProgressBar::Draw(const std::string& line) {
  const std::string redraw = absl::StrCat("\r", line, "\x1b[K");
  if (std::fputs(redraw.c_str(), terminal_) < 0 || std::fflush(terminal_) != 0) {
    terminal_ = nullptr;
    shown_percent_ = -1;
  }
}

}  // namespace lowtide::core
