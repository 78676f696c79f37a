// lowtide predict

#include "predict/predict.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "base/units.h"
#include "cli/command.h"
#include "graph/format.h"
#include "report/terminal.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

struct PredictFlags {
  std::string profile;
  cost::Target target;
  std::optional<double> host_speed;
  std::string model;
  std::vector<std::string> cards;
  std::string output;
};

void PrintAsJson(const Profile& measured, const Profile& profile, const Prediction& mark) {
  OrderedJson json;
  json["model"] = profile.model.name;
  json["predicted"] = true;
  json["device"] = profile.device.name;
  json["measured_on"] = mark.measured_on;
  json["batch_ratio"] = mark.batch_ratio;
  if (profile.mode != ProfileMode::kTime) json["peak_bytes"] = PeakBytes(profile);
  json["capacity_bytes"] = profile.device.capacity_bytes;
  json["step_seconds"] = StepSeconds(profile);
  json["measured_step_seconds"] = StepSeconds(measured);
  json["caveats"] = mark.caveats;
  PrintJson(json);
}

void PrintText(const Profile& measured, const Profile& profile) {
  Table table({Left(""), Right("measured"), Right("predicted"), Right("change")});
  table.Add({"step time", FormatSeconds(StepSeconds(measured)), FormatSeconds(StepSeconds(profile)),
             FormatChange(StepSeconds(measured), StepSeconds(profile))});
  if (const int64_t before = PeakBytes(measured), after = PeakBytes(profile); before > 0) {
    table.Add({"peak", FormatBytes(before), FormatBytes(after),
               FormatChange(static_cast<double>(before), static_cast<double>(after))});
  }
  std::cout << Headline(profile) << "\n\n" << table.Text() << CaveatText(profile);
}

absl::Status RunPredict(const PredictFlags& flags, const Context& context) {
  cost::Target target = flags.target;
  if (target.device.empty() && target.batch == 0) {
    return absl::InvalidArgumentError(
        "Name what to predict for: --device H200, --batch 64 or both.");
  }
  if (target.from_batch > 0 && target.batch == 0) {
    return absl::InvalidArgumentError("--from-batch goes with --batch, the size to predict for.");
  }
  target.host_speed = flags.host_speed.value_or(1);
  if (target.host_speed == 0) return absl::InvalidArgumentError("--host-speed must be above 0.");
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, {flags.profile, flags.model}));
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, flags.cards));

  LOWTIDE_ASSIGN_OR_RETURN(const cost::Cards cards, cost::Cards::Load(flags.cards));
  LOWTIDE_ASSIGN_OR_RETURN(const cost::Model model, cost::LoadModel(flags.model));
  LOWTIDE_ASSIGN_OR_RETURN(const Profile measured, LoadProfile(flags.profile));
  LOWTIDE_ASSIGN_OR_RETURN(const Profile profile, cost::Predict(measured, target, model, cards));
  if (!flags.output.empty()) LOWTIDE_RETURN_IF_ERROR(SaveProfile(profile, flags.output));
  if (context.json) {
    PrintAsJson(measured, profile, profile.prediction.value_or(Prediction{}));
  } else {
    PrintText(measured, profile);
    if (!flags.output.empty()) std::cout << "\nWrote " << Printable(flags.output) << ".\n";
  }
  return absl::OkStatus();
}

}  // namespace

Work DefinePredict(CLI::App& app) {
  auto given = std::make_shared<PredictFlags>();
  app.add_option("PROFILE", given->profile, "A file from `lowtide profile -o`")->required();
  app.add_option("--device", given->target.device, "A card, such as H200, A100 or \"RTX 4090\"");
  AddInteger(app, "--batch", given->target.batch, 1, "The batch size to predict for");
  AddInteger(app, "--from-batch", given->target.from_batch, 1,
             "The profile's batch size; by default the first size of its largest input");
  AddNumber(app, "--host-speed", given->host_speed,
            "How many times as fast the other host launches ops; by default 1");
  app.add_option("--cost-model", given->model, "A file from `lowtide cost train` or `tune`");
  app.add_option("--cards", given->cards, "CSV files that describe more cards");
  app.add_option("-o,--output", given->output, "Where to write the predicted profile");
  return [given](const Context& context) { return RunPredict(*given, context); };
}

}  // namespace lowtide::core
