// Puts off the signals that would end the process, while it has something to finish.

#ifndef LOWTIDE_BASE_SIGNALS_H_
#define LOWTIDE_BASE_SIGNALS_H_

#include "absl/status/status.h"

namespace lowtide::core {

// While there is one of these, on any thread, SIGINT, SIGTERM, SIGHUP and SIGPIPE are only noted.
// When the last one goes, the first such signal ends the process as it would have. A signal that
// the program handles or ignores, as under nohup, is left alone.
class SignalHold {
 public:
  // `notice`, a literal, goes to stderr when the first signal comes.
  explicit SignalHold(const char* notice = nullptr);
  SignalHold(const SignalHold&) = delete;
  SignalHold& operator=(const SignalHold&) = delete;
  ~SignalHold();

  // Cancelled, with the signal's name, once one is waiting.
  static absl::Status Check();
};

}  // namespace lowtide::core

#endif  // LOWTIDE_BASE_SIGNALS_H_
