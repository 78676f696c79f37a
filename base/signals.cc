#include "base/signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <mutex>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lowtide::core {
namespace {

constexpr std::array<std::pair<int, const char*>, 4> kSignals = {
    {{SIGINT, "SIGINT"}, {SIGTERM, "SIGTERM"}, {SIGHUP, "SIGHUP"}, {SIGPIPE, "SIGPIPE"}}};

std::mutex mutex;
int holds = 0;
// The handler reads these.
std::atomic<int> waiting = 0;
std::atomic<pid_t> holder = 0;
std::atomic<const char*> first_notice = nullptr;

void Note(int number) {
  // A forked child has the handler, but nothing that would ever act on the note.
  if (getpid() != holder) {
    std::signal(number, SIG_DFL);
    kill(getpid(), number);
    return;
  }
  int none = 0;
  const char* notice = first_notice;
  if (!waiting.compare_exchange_strong(none, number) || notice == nullptr) return;
  const int error = errno;
  std::ignore = write(STDERR_FILENO, notice, std::strlen(notice));
  errno = error;
}

void ReplaceHandlers(void (*from)(int), void (*to)(int)) {
  for (const auto& [number, name] : kSignals) {
    struct sigaction action = {};
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != from) continue;
    action.sa_handler = to;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

}  // namespace

SignalHold::SignalHold(const char* notice) {
  const std::scoped_lock lock(mutex);
  if (holds++ > 0) return;
  holder = getpid();
  first_notice = notice;
  ReplaceHandlers(SIG_DFL, Note);
}

SignalHold::~SignalHold() {
  const std::scoped_lock lock(mutex);
  if (--holds > 0) return;
  ReplaceHandlers(Note, SIG_DFL);
  if (const int number = waiting.exchange(0)) kill(getpid(), number);
}

absl::Status SignalHold::Check() {
  for (const auto& [number, name] : kSignals) {
    if (number == waiting) return absl::CancelledError(absl::StrCat("Stopped by ", name, "."));
  }
  return absl::OkStatus();
}

}  // namespace lowtide::core
