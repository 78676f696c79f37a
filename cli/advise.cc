// lowtide advise

#include <filesystem>
#include <iostream>
#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/numbers.h"
#include "base/status.h"
#include "cli/command.h"
#include "cli/model_flags.h"
#include "models/errors.h"
#include "predict/advice/advisor.h"
#include "profiler/meter.h"
#include "report/advice_text.h"
#include "report/page.h"
#include "report/progress.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

struct AdviseFlags {
  ModelFlags model;
  std::vector<std::string> batches;
  std::vector<std::string> also_at;
  std::string budget;
  std::string fragmentation;
  std::string global_batch;
  std::string tag;
  std::vector<std::string> outputs;

  bool AsksAnything() const {
    return !(model.inputs.empty() && batches.empty() && also_at.empty() && budget.empty() &&
             fragmentation.empty() && global_batch.empty() && tag.empty());
  }
};

std::string Extension(const std::string& path) {
  return absl::AsciiStrToLower(std::filesystem::path(path).extension().string());
}

bool IsPage(const std::string& path) {
  return Extension(path) == ".html" || Extension(path) == ".htm";
}

absl::StatusOr<AdviceOptions> ParseOptions(const AdviseFlags& flags) {
  AdviceOptions options{.machine = flags.tag};
  if (!flags.batches.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(options.batches, ParseBatches(absl::StrJoin(flags.batches, " ")));
  }
  LOWTIDE_ASSIGN_OR_RETURN(options.also_at, ParseBatches(absl::StrJoin(flags.also_at, " ")));
  if (!flags.budget.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(options.memory_bytes, ParseMemory(flags.budget));
  }
  if (!flags.fragmentation.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(options.fragmentation, ParseFragmentation(flags.fragmentation));
  }
  if (!flags.global_batch.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(options.global_batch, ParseInteger(flags.global_batch));
  }
  LOWTIDE_RETURN_IF_ERROR(CheckAdviceOptions(options));
  return options;
}

ModelFlags AtBatch(ModelFlags flags, int64_t batch) {
  for (std::string& input : flags.inputs) input = WithBatch(input, batch);
  flags.target = WithBatch(flags.target, batch);
  return flags;
}

absl::StatusOr<Profile> ProbeTrainer(Trainer& trainer, int64_t batch, ProfileOptions options,
                                     std::optional<int64_t> budget_bytes) {
  ProgressBar bar(absl::StrCat("Profiling B = ", batch));
  options.progress = bar.Callback();
  Profile profile;
  const absl::Status status = Catching([&] {
    LOWTIDE_RETURN_IF_ERROR(trainer.Start());
    LOWTIDE_ASSIGN_OR_RETURN(
        profile, ProfileProbe([&] { trainer.Step(); }, trainer.subject(), options, budget_bytes));
    return absl::OkStatus();
  });
  if (status.ok()) return profile;
  if (IsOutOfMemory(status)) return absl::ResourceExhaustedError(status.message());
  return absl::Status(status.code(),
                      absl::StrCat("With B = ", batch, " (see --batches): ", status.message()));
}

absl::StatusOr<Advice> Measure(const ModelFlags& flags, const AdviceOptions& options,
                               const Context& context) {
  if (AtBatch(flags, 1).inputs == flags.inputs) {
    return absl::InvalidArgumentError(
        "No --input has a B, which marks what grows. Write Bx3x224x224 for a batch, or "
        "1xB:int64:0..30000 for a length.");
  }
  std::unique_ptr<Trainer> trainer;
  const auto probe = [&](int64_t batch) -> absl::StatusOr<Profile> {
    LOWTIDE_ASSIGN_OR_RETURN(ModelSetup setup, SetUp(AtBatch(flags, batch), context));
    if (trainer) {
      trainer->SetInputs(setup.trainer.inputs, setup.trainer.target);
    } else {
      LOWTIDE_ASSIGN_OR_RETURN(trainer, OpenTrainer(setup));
    }
    return ProbeTrainer(*trainer, batch, setup.profile, options.BudgetBytes());
  };
  LOWTIDE_ASSIGN_OR_RETURN(const Advisor advisor, Advisor::Create(probe, options));
  return advisor.advice();
}

absl::Status RunAdvise(const AdviseFlags& flags, const Context& context) {
  for (const std::string& output : flags.outputs) {
    if (!IsPage(output) && Extension(output) != ".json") {
      return absl::InvalidArgumentError(
          absl::StrCat("The name ", output, " does not say what to write. End it in .json for the ",
                       "advice, or .html for the page."));
    }
    LOWTIDE_RETURN_IF_ERROR(CheckOutput(output, FilesRead(flags.model)));
  }
  LOWTIDE_ASSIGN_OR_RETURN(const AdviceOptions options, ParseOptions(flags));
  const bool saved = Extension(flags.model.path) == ".json";
  if (saved && flags.AsksAnything()) {
    return absl::InvalidArgumentError(
        "Saved advice is shown as it is, so only -o and --json go with it. To ask something else, "
        "name the model.");
  }
  LOWTIDE_ASSIGN_OR_RETURN(const Advice advice, saved ? LoadAdvice(flags.model.path)
                                                      : Measure(flags.model, options, context));
  std::cout << (context.json ? AdviceJson(advice) : AdviceText(advice, options.also_at));
  for (const std::string& output : flags.outputs) {
    LOWTIDE_RETURN_IF_ERROR(
        WriteFile(output, IsPage(output) ? AdvicePage(advice) : AdviceJson(advice)));
    if (!context.json) std::cout << "Wrote " << Printable(output) << ".\n";
  }
  return absl::OkStatus();
}

}  // namespace

Work DefineAdvise(CLI::App& app) {
  auto given = std::make_shared<AdviseFlags>();
  AddModelFlags(app, &given->model);
  app.add_option("--batches", given->batches,
                 "What to measure for the B in --input and --target; by default 4,8,12");
  app.add_option("--at", given->also_at, "More batch sizes to predict");
  app.add_option("--budget", given->budget, "The memory to fit in; by default the device's");
  app.add_option("--fragmentation", given->fragmentation,
                 "The share of it that cannot be used; by default 8% of the device's, or 0");
  app.add_option("--global-batch", given->global_batch,
                 "Samples for each optimizer step, to weigh gradient accumulation");
  app.add_option("--tag", given->tag, "A name for this machine; by default the device's");
  app.add_option("-o,--output", given->outputs,
                 "advice.json, which can stand for MODEL later, and advice.html");
  return [given](const Context& context) { return RunAdvise(*given, context); };
}

}  // namespace lowtide::core
