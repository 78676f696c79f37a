// What a command is made of. Each one is a function in a file of its own that declares its flags
// and returns its work, plus a line in the list in cli.cc:
//
//   Work DefineShow(CLI::App& app) {
//     auto path = std::make_shared<std::string>();
//     app.add_option("PROFILE", *path, "A file from `lowtide profile`")->required();
//     return [path](const Context& context) { return Show(*path, context); };
//   }

#ifndef LOWTIDE_CLI_COMMAND_H_
#define LOWTIDE_CLI_COMMAND_H_

#include <CLI/CLI.hpp>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/json.h"
#include "cli/cli.h"

namespace lowtide::core {

struct Context {
  // Every command takes --json: stdout then gets one JSON object and nothing else.
  bool json = false;
  ModelOpener open_python_model;
  // Starts a SignalHold with this notice, which lasts until the work's error has been printed.
  std::function<void(const char*)> hold_signals;
};

// Its error is printed, and becomes the exit status as base/status.h says.
using Work = std::function<absl::Status(const Context&)>;

// Flags that take numbers as people type them. What `target` holds beforehand is the default.
void AddInteger(CLI::App& app, const std::string& names, int64_t& target, int64_t least,
                const std::string& help);
void AddNumber(CLI::App& app, const std::string& names, std::optional<double>& target,
               const std::string& help);

void PrintJson(const OrderedJson& json);

// Prints a warning on stderr.
void Warn(const std::string& message);

// The value of --host-limit; nothing if it was not given.
absl::StatusOr<std::optional<int64_t>> ParseHostLimitFlag(const std::string& text);

// Fails, before the work starts, if `output` cannot be written or would replace one of `inputs`.
// An empty `output` passes.
absl::Status CheckOutput(const std::string& output, const std::vector<std::string>& inputs);

Work DefineGraph(CLI::App& app);
Work DefineProfile(CLI::App& app);
Work DefinePlan(CLI::App& app);
Work DefineTrain(CLI::App& app);
Work DefineReport(CLI::App& app);
Work DefineAdvise(CLI::App& app);
Work DefineDiff(CLI::App& app);
Work DefineBuckets(CLI::App& app);
Work DefineBenchOp(CLI::App& app);
Work DefinePredict(CLI::App& app);
Work DefineCost(CLI::App& app);

}  // namespace lowtide::core

#endif  // LOWTIDE_CLI_COMMAND_H_
