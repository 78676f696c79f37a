#include "cli/cli.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/numbers.h"
#include "base/signals.h"
#include "base/status.h"
#include "base/units.h"
#include "cli/command.h"
#include "models/errors.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

struct Command {
  const char* name;
  const char* summary;
  Work (*define)(CLI::App&);
};

constexpr std::array kCommands = {
    Command{"graph", "List a TorchScript model's IR, and measure its nodes", DefineGraph},
    Command{"profile", "Measure the time and memory of a training step", DefineProfile},
    Command{"plan", "Choose what to swap and recompute to fit a budget", DefinePlan},
    Command{"train", "Train inside a budget", DefineTrain},
    Command{"report", "Show a profile as a page, a Perfetto trace, CSV or text", DefineReport},
    Command{"advise", "Choose a batch size and a method from a few small steps", DefineAdvise},
    Command{"diff", "Show what changed between two profiles", DefineDiff},
    Command{"buckets", "List the gradient order, and advise on all-reduce buckets", DefineBuckets},
    Command{"bench-op", "Time one convolution or linear layer", DefineBenchOp},
    Command{"predict", "Predict a profile for another device or batch size", DefinePredict},
    Command{"cost", "Collect data for the op-latency model; train, tune or test it", DefineCost},
};

enum ExitStatus : uint8_t { kDone = 0, kFailed = 1, kWrongUsage = 2, kOverBudget = 3 };

// The number that was given for `flag`, or else the parser's kind of error.
template <typename Number>
Number AtLeast(int64_t least, const absl::StatusOr<Number>& number, const std::string& flag) {
  if (!number.ok()) throw CLI::ValidationError(flag, std::string(number.status().message()));
  if (*number >= least) return *number;
  throw CLI::ValidationError(flag, absl::StrCat(*number, " is too low. Give ", least, " or more."));
}

// Mends two things that the shell and the parser would take apart.
std::vector<std::string> Mend(const std::vector<std::string>& arguments) {
  std::vector<std::string> mended;
  for (const std::string& argument : arguments) {
    // `--budget 20 GB`, without quotes.
    const size_t count = mended.size();
    if (count >= 2 && (mended[count - 2] == "--budget" || mended[count - 2] == "--host-limit") &&
        !argument.empty() && (absl::ascii_isalpha(argument.front()) || argument == "%") &&
        ParseBudget(mended.back() + " " + argument).ok()) {
      mended.back() += " " + argument;
      continue;
    }
    // CLI11 reads `[32,3,224,224]` as four values.
    std::string& added = mended.emplace_back(argument);
    const size_t open = added.starts_with("--") ? added.find('=') + 1 : 0;
    const std::string sizes = Tidy(added.substr(open, added.find(':', open) - open));
    const auto wordy = [](char c) { return absl::ascii_isalpha(c) && c != 'x' && c != 'b'; };
    if (added.ends_with(']') && added[open] == '[' && std::ranges::none_of(sizes, wordy)) {
      added[open] = '(';
      added.back() = ')';
    }
  }
  return mended;
}

void Say(const char* label, absl::string_view message) {
  std::vector<std::string> lines = absl::StrSplit(absl::StripAsciiWhitespace(message), '\n');
  for (std::string& line : lines) line = Printable(line);
  std::cerr << label << ": " << absl::StrJoin(lines, "\n") << '\n';
}

ExitStatus Finish(const absl::Status& status) {
  const bool printed = static_cast<bool>(std::cout.flush());
  if (status.ok() && printed) return kDone;
  Say("error", status.ok() ? "Cannot write to standard output." : status.message());
  if (absl::IsInvalidArgument(status) || absl::IsNotFound(status)) return kWrongUsage;
  return absl::IsResourceExhausted(status) ? kOverBudget : kFailed;
}

}  // namespace

void AddInteger(CLI::App& app, const std::string& names, int64_t& target, int64_t least,
                const std::string& help) {
  const auto read = [=, &target](const std::string& text) {
    target = AtLeast(least, ParseInteger(text), names);
  };
  app.add_option_function<std::string>(names, read, help)
      ->type_name("INT")
      ->default_str(std::to_string(target));
}

void AddNumber(CLI::App& app, const std::string& names, std::optional<double>& target,
               const std::string& help) {
  const auto read = [=, &target](const std::string& text) {
    target = AtLeast(0, ParseNumber(text), names);
  };
  app.add_option_function<std::string>(names, read, help)->type_name("NUMBER");
}

void PrintJson(const OrderedJson& json) {
  std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
}

void Warn(const std::string& message) { Say("warning", message); }

absl::StatusOr<std::optional<int64_t>> ParseHostLimitFlag(const std::string& text) {
  if (text.empty()) return std::nullopt;
  LOWTIDE_ASSIGN_OR_RETURN(const int64_t bytes, ParseBytes(text));
  if (bytes == 0 || bytes >= kKiB || !ParseNumber(text).ok()) return bytes;
  return RefuseText(text, "has no unit, and as bytes it leaves --host-limit no room",
                    absl::StrCat("Write ", bytes, "GiB or ", bytes, "MiB, or 0 to swap nothing."));
}

absl::Status CheckOutput(const std::string& output, const std::vector<std::string>& inputs) {
  if (output.empty()) return absl::OkStatus();
  for (const std::string& input : inputs) {
    if (std::error_code ignored; !std::filesystem::equivalent(output, input, ignored)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("-o would replace ", input, ", which is the input. Name another file."));
  }
  return CheckWritable(output);
}

int Main(const std::vector<std::string>& arguments, const ModelOpener& open_python_model) {
  CLI::App app("Train PyTorch models inside a memory budget, with the same gradients.", "lowtide");
  app.set_version_flag("--version", "lowtide " LOWTIDE_VERSION);
  app.require_subcommand(0, 1);
  app.option_defaults()->always_capture_default();

  std::signal(SIGXFSZ, SIG_IGN);  // A limit on the size of files is then an error like a full disk.
  std::optional<SignalHold> hold;
  Context context = {.open_python_model = open_python_model,
                     .hold_signals = [&hold](const char* notice) { hold.emplace(notice); }};
  std::vector<std::pair<const CLI::App*, Work>> works;
  app.add_subcommand("run", "Run a Python training script, unchanged, inside a budget");
  // The Python package's command takes this one before it gets here.
  if (!arguments.empty() && arguments[0] == "run") {
    return Finish(absl::InvalidArgumentError(
        "`run` needs the Python package. Install it, and use `python -m lowtide run`."));
  }
  for (const Command& command : kCommands) {
    CLI::App* parser = app.add_subcommand(command.name, command.summary);
    works.emplace_back(parser, command.define(*parser));
    parser->add_flag("--json", context.json, "Print one JSON object instead of text");
  }

  std::vector<std::string> reversed = Mend(arguments);
  std::ranges::reverse(reversed);
  std::optional<std::string> complaint;
  try {
    app.parse(reversed);
  } catch (const CLI::Success& help_or_version) {
    app.exit(help_or_version);
    return Finish(absl::OkStatus());
  } catch (const CLI::ParseError& error) {
    complaint = error.what();
  }

  const auto chosen = std::ranges::find_if(works, [](auto& work) { return work.first->parsed(); });
  if (chosen == works.end()) {
    std::cerr << app.help();
    return Finish(absl::InvalidArgumentError(
        arguments.empty() ? "Name one of these commands."
                          : absl::StrCat("'", arguments[0], "' is not one of these commands.")));
  }
  if (complaint) {
    return Finish(absl::InvalidArgumentError(
        absl::StrCat(*complaint, "\nSee `lowtide ", chosen->first->get_name(), " --help`.")));
  }
  return Finish(Catching([&] { return chosen->second(context); }));
}

}  // namespace lowtide::core
