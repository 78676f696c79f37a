// lowtide train

#include <algorithm>
#include <cmath>
#include <iostream>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/model_flags.h"
#include "cli/run.h"
#include "cli/trained_file.h"
#include "graph/format.h"
#include "graph/names.h"
#include "models/errors.h"
#include "planner/planner.h"
#include "report/shortfall.h"
#include "report/text.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

struct TrainFlags {
  ModelFlags model;
  std::string plan;
  std::string budget;
  std::string strategy;
  int64_t steps = 5;
  bool verify = false;
  std::string output;
};

// The run that --verify compares with.
struct Baseline {
  Run run;
  bool swapped = false;  // Plain PyTorch did not fit, so every saved value was swapped.
};

struct Outcome {
  std::shared_ptr<const Plan> plan;
  Run run;
  std::optional<Baseline> baseline;
  std::optional<std::string> difference;
};

absl::StatusOr<Plan> ProfileAndPlan(Trainer& trainer, ProfileOptions profiling,
                                    const BudgetSpec& budget, Strategy strategy) {
  absl::StatusOr<Profile> profile = ProfileTrainer(trainer, profiling);
  if (IsOutOfMemory(profile.status())) {
    profiling.mode = ProfileMode::kSwap;
    profile = ProfileTrainer(trainer, profiling);
  }
  if (IsOutOfMemory(profile.status())) {
    return absl::ResourceExhaustedError(
        absl::StrCat("The step does not fit on the device even with every saved value swapped ",
                     "out. Use a smaller batch.\n  cause: ", profile.status().message()));
  }
  LOWTIDE_RETURN_IF_ERROR(profile.status());
  return PlanOrExplain(*profile, {.budget_bytes = budget.Resolve(PeakBytes(*profile),
                                                                 profile->device.capacity_bytes),
                                  .strategy = strategy,
                                  .host_limit_bytes = profiling.host_limit_bytes});
}

absl::StatusOr<Baseline> RunBaseline(Trainer& trainer, const RunOptions& planned, bool may_fit) {
  RunOptions options = {.label = "Verifying", .steps = planned.steps, .digest = true};
  if (may_fit) {
    absl::StatusOr<Run> plain = RunSteps(trainer, options);
    if (plain.ok()) return Baseline{.run = *std::move(plain)};
    if (!IsOutOfMemory(plain.status())) return plain.status();
  }
  LimitOptions& swap_all = options.governor.emplace(planned.governor.value_or(LimitOptions()));
  swap_all.plan = nullptr;
  swap_all.budget = BudgetSpec{.form = BudgetSpec::Form::kFraction, .fraction = 1};
  swap_all.strategy = Strategy::kSwap;
  swap_all.warn = [](const std::string& /*over_budget*/) {};
  LOWTIDE_ASSIGN_OR_RETURN(Run swapped, RunSteps(trainer, options));
  return Baseline{.run = std::move(swapped), .swapped = true};
}

absl::Status Verify(Trainer& trainer, const RunOptions& planned, c10::Device device,
                    Outcome& outcome) {
  const bool may_fit = outcome.plan->unplanned_peak_bytes <= CapacityBytes(device);
  LOWTIDE_ASSIGN_OR_RETURN(outcome.baseline, RunBaseline(trainer, planned, may_fit));
  outcome.difference = FirstDifference(outcome.run, outcome.baseline->run);
  return absl::OkStatus();
}

void PrintAsJson(const Outcome& outcome) {
  const Plan& plan = *outcome.plan;
  const Run& run = outcome.run;
  OrderedJson json;
  json["model"] = plan.model.name;
  json["strategy"] = Name(plan.strategy);
  json["budget_bytes"] = plan.budget_bytes;
  json["peak_bytes"] = run.peak_bytes;
  json["step_seconds"] = run.step_seconds;
  json["predicted_peak_bytes"] = plan.peak_bytes;
  json["predicted_step_seconds"] = plan.step_seconds;
  json["unplanned_peak_bytes"] = plan.unplanned_peak_bytes;
  json["unplanned_step_seconds"] = plan.unplanned_step_seconds;
  json["swapped_bytes"] = run.last_step.swapped_bytes;
  json["recomputed_bytes"] = run.last_step.recomputed_bytes;
  json["unplanned_evictions"] = run.last_step.unplanned_evictions;
  json["unmatched_ops"] = run.last_step.unmatched_ops;
  json["losses"] = run.losses;
  if (outcome.baseline) {
    json["baseline"] = outcome.baseline->swapped ? "swap" : "unplanned";
    json["baseline_peak_bytes"] = outcome.baseline->run.peak_bytes;
    json["baseline_step_seconds"] = outcome.baseline->run.step_seconds;
    json["identical"] = !outcome.difference;
    if (outcome.difference) json["first_difference"] = *outcome.difference;
  }
  PrintJson(json);
}

void PrintText(const Outcome& outcome) {
  const Plan& plan = *outcome.plan;
  const Run& run = outcome.run;
  const Run* plain =
      outcome.baseline && !outcome.baseline->swapped ? &outcome.baseline->run : nullptr;
  const int64_t bytes_before = plain != nullptr ? plain->peak_bytes : plan.unplanned_peak_bytes;
  const double seconds_before =
      plain != nullptr ? plain->step_seconds : plan.unplanned_step_seconds;

  Table table({Left(""), Right(plain != nullptr ? "before" : "before (profiled)"), Right("after"),
               Right("change"), Right("predicted")});
  table.Add({"peak memory", FormatBytes(bytes_before), FormatBytes(run.peak_bytes),
             FormatChange(static_cast<double>(bytes_before), static_cast<double>(run.peak_bytes)),
             FormatBytes(plan.peak_bytes)});
  table.Add({"step time", FormatSeconds(seconds_before), FormatSeconds(run.step_seconds),
             FormatChange(seconds_before, run.step_seconds), FormatSeconds(plan.step_seconds)});
  table.Add({"last loss", plain != nullptr ? absl::StrCat(plain->losses.back()) : "",
             absl::StrCat(run.losses.back())});
  std::cout << "Trained " << Printable(plan.model.name) << " for "
            << FormatCount(std::ssize(run.losses), "step") << " with a budget of "
            << FormatBytes(plan.budget_bytes) << ".\n\n"
            << table.Text() << "\nThe last step recomputed "
            << FormatBytes(run.last_step.recomputed_bytes) << " and swapped "
            << FormatBytes(run.last_step.swapped_bytes) << ".\n";
  if (!outcome.baseline) return;
  if (plain == nullptr) {
    std::cout << "Plain PyTorch does not fit, so the comparison is with swapping everything.\n";
  }
  if (!outcome.difference) {
    std::cout
        << "Losses, gradients, weights, buffers and random state are identical, bit for bit.\n";
  }
}

// What the exit status should say about a run that finished.
absl::Status Judge(const Outcome& outcome, bool kernels_repeat) {
  if (outcome.difference) {
    return absl::InternalError(absl::StrCat(
        "The two runs differ, first in ", *outcome.difference, ". ",
        kernels_repeat
            ? "Unless the model has state or randomness outside PyTorch, please report this."
            : "Some GPU kernels give other bits in each run: verify again with --deterministic."));
  }
  const std::vector<double>& losses = outcome.run.losses;
  if (const auto bad = std::ranges::find_if_not(losses, [](double x) { return std::isfinite(x); });
      bad != losses.end()) {
    Warn(absl::StrCat("The loss is ", *bad, " in step ", bad - losses.begin() + 1,
                      ". Lower --lr, or give inputs in the range that the model expects."));
  }
  if (outcome.run.peak_bytes > outcome.plan->budget_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "The peak was ", FormatBytes(outcome.run.peak_bytes), ", which is ",
        FormatBytes(outcome.run.peak_bytes - outcome.plan->budget_bytes),
        " over the budget. Plan for these same inputs and flags, or raise the budget."));
  }
  return absl::OkStatus();
}

absl::Status Train(const TrainFlags& flags, const Context& context) {
  if (flags.plan.empty() == flags.budget.empty()) {
    return absl::InvalidArgumentError(
        "Give either --budget (20GiB, 50% or auto) or --plan (a file from `lowtide plan -o`).");
  }
  if (!flags.plan.empty() && !flags.strategy.empty()) {
    return absl::InvalidArgumentError(
        "A plan has its strategy already. Give --strategy to `lowtide plan`, or with --budget.");
  }
  Plan plan;
  BudgetSpec budget;
  if (flags.plan.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(budget, ParseBudget(flags.budget));
    if (!flags.strategy.empty()) {
      LOWTIDE_ASSIGN_OR_RETURN(plan.strategy, ParseName<Strategy>(flags.strategy));
    }
  } else {
    LOWTIDE_ASSIGN_OR_RETURN(plan, LoadPlan(flags.plan));
  }
  std::vector<std::string> kept = FilesRead(flags.model);
  std::erase(kept, flags.model.path);  // Trained weights may well be meant to replace the model.
  kept.push_back(flags.plan);
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, kept));
  TrainedFile output(flags.output, flags.model.path);
  LOWTIDE_ASSIGN_OR_RETURN(ModelSetup setup, SetUp(flags.model, context));
  setup.trainer.steps = flags.steps;
  output.Watch(setup.trainer);
  const c10::Device device = setup.trainer.device;
  if (budget.form == BudgetSpec::Form::kBytes) setup.profile.ceiling_bytes = budget.bytes;
  if (!flags.plan.empty()) setup.profile.ceiling_bytes = plan.budget_bytes;
  LOWTIDE_ASSIGN_OR_RETURN(const auto trainer, OpenTrainer(setup, setup.profile.ceiling_bytes));
  if (flags.plan.empty() || flags.verify) trainer->Remember();
  if (flags.plan.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(plan, ProfileAndPlan(*trainer, setup.profile, budget, plan.strategy));
  }

  Outcome outcome;
  outcome.plan = std::make_shared<const Plan>(std::move(plan));
  const RunOptions options = {
      .label = "Training",
      .steps = flags.steps,
      .governor = LimitOptions{.plan = outcome.plan,
                               .replan = false,
                               .strategy = outcome.plan->strategy,
                               .host_limit_bytes = setup.profile.host_limit_bytes,
                               .swap_dir = setup.profile.swap_dir,
                               .warn = Warn},
      .digest = flags.verify};
  if (!flags.output.empty()) {
    context.hold_signals(
        "\nStopping after this step. Ctrl-\\ stops now, and may lose the weights.\n");
  }
  absl::Status trained = Catching([&] {
    LOWTIDE_ASSIGN_OR_RETURN(outcome.run, RunSteps(*trainer, options));
    return absl::OkStatus();
  });
  if (IsOutOfMemory(trained)) {
    trained = absl::InternalError(absl::StrCat(
        "The device ran out of memory with a budget of ", FormatBytes(outcome.plan->budget_bytes),
        ". Lower it, or use --budget auto.\n  cause: ", trained.message()));
  }
  if (!trained.ok()) return output.Rescue(*trainer, trained, flags.steps);
  // Now, as verifying starts from the first weights again, and may fail.
  LOWTIDE_RETURN_IF_ERROR(output.Save(*trainer));

  const absl::Status verified =
      flags.verify ? Catching([&] { return Verify(*trainer, options, device, outcome); })
                   : absl::OkStatus();
  // The baseline's weights are then the ones to trust.
  if (outcome.difference) LOWTIDE_RETURN_IF_ERROR(output.Save(*trainer));
  if (context.json) {
    PrintAsJson(outcome);
  } else {
    PrintText(outcome);
    if (!flags.output.empty()) std::cout << "Wrote " << Printable(flags.output) << ".\n";
  }
  if (!verified.ok()) {
    return absl::InternalError(absl::StrCat(
        "The training finished, but the run to compare it with did not, so it is not verified.",
        "\n  cause: ", verified.message()));
  }
  return Judge(outcome, device.is_cpu() || flags.model.deterministic);
}

}  // namespace

Work DefineTrain(CLI::App& app) {
  auto given = std::make_shared<TrainFlags>();
  AddModelFlags(app, &given->model);
  app.add_option("--budget", given->budget,
                 "20GiB, 50% of the unplanned peak, or auto. Profiles and plans first");
  app.add_option("--strategy", given->strategy, "With --budget: best, msps, recompute or swap");
  app.add_option("--plan", given->plan, "Instead of --budget, a file from `lowtide plan -o`");
  AddInteger(app, "--steps", given->steps, 1, "How many steps to train for");
  app.add_flag("--verify", given->verify, "Train without a plan too, and compare bit for bit");
  app.add_option("-o,--output", given->output, "Where to write the trained model");
  return [given](const Context& context) { return Train(*given, context); };
}

}  // namespace lowtide::core
