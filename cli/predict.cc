// lowtide predict

#include "cost/predict.h"

#include <iostream>
#include <memory>

#include "cli/command.h"
#include "cli/json.h"
#include "graph/format.h"
#include "graph/status.h"
#include "graph/units.h"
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

void PrintJson(const Profile& measured, const Profile& profile, const Prediction& mark) {
  JsonObject json;
  json.Set("model", profile.model.name);
  json.Set("predicted", true);
  json.Set("device", profile.device.name);
  json.Set("measured_on", mark.measured_on);
  json.Set("batch_ratio", mark.batch_ratio);
  if (profile.mode != ProfileMode::kTime) json.Set("peak_bytes", PeakBytes(profile));
  json.Set("capacity_bytes", profile.device.capacity_bytes);
  json.Set("step_seconds", StepSeconds(profile));
  json.Set("measured_step_seconds", StepSeconds(measured));
  json.Set("caveats", mark.caveats);
  json.Print();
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
    PrintJson(measured, profile, profile.prediction.value_or(Prediction{}));
  } else {
    PrintText(measured, profile);
    if (!flags.output.empty()) std::cout << "\nWrote " << Printable(flags.output) << ".\n";
  }
  return absl::OkStatus();
}

}  // namespace

Work DefinePredict(Flags& flags) {
  auto given = std::make_shared<PredictFlags>();
  flags.Positional("PROFILE", &given->profile, "A file from `lowtide profile -o`");
  flags.Text("--device", &given->target.device, "A card, such as H200, A100 or \"RTX 4090\"");
  flags.Integer("--batch", &given->target.batch, 1, "The batch size to predict for");
  flags.Integer("--from-batch", &given->target.from_batch, 1,
                "The profile's batch size; by default the first size of its largest input");
  flags.Number("--host-speed", &given->host_speed,
               "How many times as fast the other host launches ops; by default 1");
  flags.Text("--cost-model", &given->model, "A file from `lowtide cost train` or `tune`");
  flags.List("--cards", &given->cards, "CSV files that describe more cards");
  flags.Text("-o,--output", &given->output, "Where to write the predicted profile");
  return [given](const Context& context) { return RunPredict(*given, context); };
}

}  // namespace lowtide::core
