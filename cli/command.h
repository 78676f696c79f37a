// What a command is made of. Each one is a function in a file of its own that declares its flags
// and returns its work, plus a line in the list in cli.cc:
//
//   Work DefineShow(Flags& flags) {
//     auto path = std::make_shared<std::string>();
//     flags.Positional("PROFILE", path.get(), "A file from `lowtide profile`");
//     return [path](const Context& context) { return Show(*path, context); };
//   }

#ifndef LOWTIDE_CLI_COMMAND_H_
#define LOWTIDE_CLI_COMMAND_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/cli.h"

namespace lowtide::core {

// Keeps the argument parser, which is slow to compile, out of the commands' files. `names` is
// "--steps" or "-o,--output". What a target holds beforehand is its default.
class Flags {
 public:
  virtual ~Flags() = default;

  virtual void Positional(const std::string& name, std::string* target,
                          const std::string& help) = 0;
  virtual void Switch(const std::string& names, bool* target, const std::string& help) = 0;
  virtual void Text(const std::string& names, std::string* target, const std::string& help) = 0;
  // Takes one or more values, and may be repeated.
  virtual void List(const std::string& names, std::vector<std::string>* target,
                    const std::string& help) = 0;
  virtual void Integer(const std::string& names, int64_t* target, int64_t least,
                       const std::string& help) = 0;
  // Finite and not negative.
  virtual void Number(const std::string& names, std::optional<double>* target,
                      const std::string& help) = 0;
};

struct Context {
  // Every command takes --json: stdout then gets one JSON object and nothing else.
  bool json = false;
  ModelOpener open_python_model;
  // Starts a SignalHold with this notice, which lasts until the work's error has been printed.
  std::function<void(const char*)> hold_signals;
};

// Its error is printed, and becomes the exit status as graph/status.h says.
using Work = std::function<absl::Status(const Context&)>;

// Prints a warning on stderr.
void Warn(const std::string& message);

// The value of --host-limit; nothing if it was not given.
absl::StatusOr<std::optional<int64_t>> ParseHostLimitFlag(const std::string& text);

// Fails, before the work starts, if `output` cannot be written or would replace one of `inputs`.
// An empty `output` passes.
absl::Status CheckOutput(const std::string& output, const std::vector<std::string>& inputs);

Work DefineGraph(Flags& flags);
Work DefineProfile(Flags& flags);
Work DefinePlan(Flags& flags);
Work DefineTrain(Flags& flags);
Work DefineReport(Flags& flags);
Work DefineAdvise(Flags& flags);
Work DefineDiff(Flags& flags);
Work DefineBuckets(Flags& flags);
Work DefineBenchOp(Flags& flags);
Work DefinePredict(Flags& flags);
Work DefineCost(Flags& flags);

}  // namespace lowtide::core

#endif  // LOWTIDE_CLI_COMMAND_H_
