// lowtide cost

#include <algorithm>
#include <array>
#include <iostream>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/numbers.h"
#include "base/status.h"
#include "cli/command.h"
#include "predict/cost/collect.h"
#include "predict/cost/evaluate.h"
#include "profiler/op_cache.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

struct CostFlags {
  std::string action;
  std::vector<std::string> files;
  std::vector<std::string> cards;
  std::string model;
  std::string output;
  std::string leave_out;
  bool search = false;
  int64_t adapt_samples = 200;
  cost::Settings settings;
  std::optional<double> learning_rate;
};

// What an action has to say, in both forms.
struct Findings {
  OrderedJson json = OrderedJson::object();
  std::string text;
};

void SetError(const cost::Error& error, OrderedJson& json) {
  json["samples"] = error.samples;
  json["mape_percent"] = error.percent();
  json["roofline_mape_percent"] = error.roofline_percent();
}

void AddErrors(const std::string& title, const cost::Errors& errors, OrderedJson& json,
               std::string& text) {
  SetError(errors.all, json);
  if (errors.all.samples == 0) return;
  Table table({Left(""), Right("samples"), Right("model"), Right("roofline")});
  const auto add_row = [&table](const std::string& name, const cost::Error& error) {
    table.Add({name, std::to_string(error.samples), FormatShare(error.percent(), 100),
               FormatShare(error.roofline_percent(), 100)});
  };
  add_row("all", errors.all);
  for (const auto& [key, group] :
       {std::pair{"by_device", &errors.by_device}, {"by_op", &errors.by_op}}) {
    OrderedJson entries = OrderedJson::object();
    for (const auto& [name, error] : *group) {
      OrderedJson entry;
      SetError(error, entry);
      entries[name] = entry;
      add_row(name, error);
    }
    json[key] = entries;
  }
  text += Section("Mean absolute percentage error " + title, table);
}

absl::Status Save(const cost::Fitted& fitted, const CostFlags& flags, Findings& outcome) {
  AddErrors("on shapes that were left out", fitted.errors, outcome.json, outcome.text);
  return cost::SaveModel(fitted.model, flags.output);
}

absl::Status Tune(const cost::DataSet& data, const CostFlags& flags, Findings& outcome) {
  if (!flags.search) {
    LOWTIDE_ASSIGN_OR_RETURN(const cost::Model model, cost::LoadModel(flags.model));
    return Save(cost::AdaptAndTest(model, data), flags, outcome);
  }
  LOWTIDE_ASSIGN_OR_RETURN(const cost::Fitted best, cost::Search(data, flags.settings));
  outcome.json["width"] = best.settings.width;
  outcome.json["learning_rate"] = best.settings.learning_rate;
  absl::StrAppendFormat(&outcome.text, "Best: --width %d --learning-rate %g\n", best.settings.width,
                        best.settings.learning_rate);
  return Save(best, flags, outcome);
}

absl::Status Test(const cost::DataSet& data, const CostFlags& flags, Findings& outcome) {
  if (flags.leave_out == "devices") {
    LOWTIDE_ASSIGN_OR_RETURN(const cost::UnseenDevices errors,
                             cost::LeaveDevicesOut(data, flags.settings, flags.adapt_samples));
    AddErrors("with each device left out", errors.unseen, outcome.json, outcome.text);
    OrderedJson adapted;
    AddErrors("after adapting to " + FormatCount(flags.adapt_samples, "sample"), errors.adapted,
              adapted, outcome.text);
    outcome.json["adapted"] = adapted;
    return absl::OkStatus();
  }
  LOWTIDE_ASSIGN_OR_RETURN(const cost::Model model, cost::LoadModel(flags.model));
  const bool all = flags.leave_out.empty();
  cost::Errors errors;
  errors.Add(model, data.Where([all](const cost::Sample& row) { return all || row.held_out(); }));
  if (errors.all.samples == 0) {
    return absl::InvalidArgumentError("None of these shapes is among the tenth that is left out.");
  }
  AddErrors(all ? "on all rows, trained on or not" : "on shapes that training leaves out", errors,
            outcome.json, outcome.text);
  return absl::OkStatus();
}

absl::Status CheckUsage(const CostFlags& flags) {
  constexpr int64_t kMostWidth = 512;
  constexpr int64_t kMostEpochs = 10'000;
  const std::string& action = flags.action;
  const bool test = action == "test";
  const bool trains = action == "train" || flags.search || flags.leave_out == "devices";
  const auto faults = std::to_array<std::pair<bool, std::string>>({
      {!test && action != "collect" && action != "train" && action != "tune",
       absl::StrCat("'", action, "' is not one of collect, train, tune and test.")},
      {flags.files.empty(), "Name profiles, op caches or CSV data sets."},
      {!test && flags.output.empty(), "Name a file to write, with -o."},
      {test && !flags.output.empty(), "`cost test` writes no file. Use --json."},
      {flags.search && action != "tune", "--search goes with `cost tune`."},
      {!flags.leave_out.empty() &&
           (!test || (flags.leave_out != "shapes" && flags.leave_out != "devices")),
       "--leave-out goes with `cost test`, and takes shapes or devices."},
      {!flags.model.empty() && (trains || action == "collect"),
       "This starts from no model, so it takes no --cost-model."},
      {flags.settings.width > kMostWidth || flags.settings.epochs > kMostEpochs,
       absl::StrCat("The limits are --width ", kMostWidth, " and --epochs ", kMostEpochs, ".")},
      {flags.settings.learning_rate == 0 || flags.settings.learning_rate > 0.1,
       "--learning-rate must be above 0, and at most 0.1."},
  });
  for (const auto& [found, message] : faults) {
    if (found) return absl::InvalidArgumentError(message);
  }
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, flags.files));
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, flags.cards));
  return CheckOutput(flags.output, {flags.model});
}

absl::Status RunCost(CostFlags flags, const Context& context) {
  flags.action = Tidy(flags.action);
  flags.leave_out = Tidy(flags.leave_out);
  if (flags.files.empty() && flags.action == "collect") flags.files = {OpCache::DefaultPath()};
  flags.settings.learning_rate = flags.learning_rate.value_or(flags.settings.learning_rate);
  LOWTIDE_RETURN_IF_ERROR(CheckUsage(flags));
  LOWTIDE_ASSIGN_OR_RETURN(const cost::Cards cards, cost::Cards::Load(flags.cards));
  LOWTIDE_ASSIGN_OR_RETURN(const auto rows, cost::Collect(flags.files, cards));

  Findings outcome;
  outcome.json["rows"] = static_cast<int64_t>(rows.size());
  outcome.text = absl::StrCat("Read ", FormatCount(std::ssize(rows), "row"), ".\n");
  if (flags.action == "collect") {
    LOWTIDE_RETURN_IF_ERROR(cost::SaveMeasurements(rows, flags.output));
  } else {
    LOWTIDE_ASSIGN_OR_RETURN(const cost::DataSet data, cost::MakeDataSet(rows, cards));
    LOWTIDE_RETURN_IF_ERROR(flags.action == "test" ? Test(data, flags, outcome)
                            : flags.action == "tune"
                                ? Tune(data, flags, outcome)
                                : Save(cost::TrainAndTest(data, flags.settings), flags, outcome));
  }
  if (!flags.output.empty()) {
    outcome.json["output"] = flags.output;
    absl::StrAppend(&outcome.text, "\nWrote ", Printable(flags.output), ".\n");
  }
  if (context.json) {
    PrintJson(outcome.json);
  } else {
    std::cout << outcome.text;
  }
  return absl::OkStatus();
}

}  // namespace

Work DefineCost(CLI::App& app) {
  auto given = std::make_shared<CostFlags>();
  cost::Settings& settings = given->settings;
  app.add_option("ACTION", given->action, "collect, train, tune or test")->required();
  app.add_option("FILE", given->files,
                 "Profiles, op caches and CSV data sets; for collect, by default your op cache");
  app.add_option("-o,--output", given->output, "The data set (collect) or the model (train, tune)");
  app.add_option("--cost-model", given->model,
                 "The model to tune or test; by default Lowtide's own");
  app.add_option("--cards", given->cards, "CSV files that describe more cards");
  app.add_flag("--search", given->search, "tune: search settings, instead of adapting a model");
  app.add_option(
      "--leave-out", given->leave_out,
      "test: shapes, for those never trained on; devices, to train without each in turn");
  AddInteger(app, "--adapt-samples", given->adapt_samples, 1,
             "How many samples of a device that was left out to adapt to");
  AddInteger(app, "--width", settings.width, 1, "Of each hidden layer");
  AddInteger(app, "--epochs", settings.epochs, 1, "Passes over the data");
  AddNumber(app, "--learning-rate", given->learning_rate,
            absl::StrCat("By default ", settings.learning_rate));
  AddInteger(app, "--seed", settings.seed, 0, "For the first weights and the order of samples");
  return [given](const Context& context) { return RunCost(*given, context); };
}

}  // namespace lowtide::core
