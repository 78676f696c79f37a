// lowtide graph

#include <algorithm>
#include <iostream>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/model_flags.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

int64_t PeakBytes(const Listing& listing) {
  int64_t bytes = 0;
  for (const ListedNode& node : listing.nodes) bytes = std::max(bytes, node.peak_bytes);
  return bytes;
}

double Seconds(const Listing& listing) {
  double seconds = 0;
  for (const ListedNode& node : listing.nodes) seconds += node.seconds;
  return seconds;
}

void PrintAsJson(const std::string& signature, const Listing& listing, bool measured) {
  std::vector<OrderedJson> nodes;
  for (const ListedNode& node : listing.nodes) {
    OrderedJson& json = nodes.emplace_back();
    json["kind"] = node.kind;
    json["text"] = node.text;
    json["depth"] = int64_t{node.depth};
    json["module"] = node.module;
    json["source"] = node.source;
    if (node.last_use) json["last_use"] = *node.last_use;
    if (!measured) continue;
    json["runs"] = node.runs;
    json["shapes"] = node.shapes;
    json["seconds"] = node.seconds;
    json["output_bytes"] = node.output_bytes;
    json["peak_bytes"] = node.peak_bytes;
    json["active_bytes"] = node.active_bytes;
  }
  OrderedJson json;
  json["signature"] = signature;
  if (measured) {
    json["peak_bytes"] = PeakBytes(listing);
    json["step_seconds"] = Seconds(listing);
  }
  json["nodes"] = nodes;
  json["returned"] = listing.returned;
  PrintJson(json);
}

std::string Indent(const ListedNode& node) {
  return std::string(static_cast<size_t>(node.depth) * 2, ' ');
}

void PrintIr(const Listing& listing) {
  const size_t width = std::to_string(listing.nodes.size()).size() + 2;
  const auto number = [width](size_t index) {
    const std::string digits = std::to_string(index);
    return absl::StrCat(std::string(width - digits.size(), ' '), digits, "  ");
  };
  for (size_t i = 0; i < listing.nodes.size(); ++i) {
    const ListedNode& node = listing.nodes[i];
    const std::string place = absl::StrCat(node.module.empty() ? "" : " ", node.module,
                                           node.source.empty() ? "" : " ", node.source);
    std::cout << number(i) << Indent(node) << Printable(node.text) << (place.empty() ? "" : "  #")
              << Printable(place) << '\n';
  }
  std::cout << number(listing.nodes.size()) << "return " << Printable(listing.returned) << '\n';
}

void PrintMeasurements(const Listing& listing) {
  Table table({Right("#"), Left("node"), Left("module"), Left("shapes"), Right("runs"),
               Right("time"), Right("new"), Right("peak"), Right("after"), Right("last use")});
  for (size_t i = 0; i < listing.nodes.size(); ++i) {
    const ListedNode& node = listing.nodes[i];
    if (!node.gives_tensors) continue;
    table.Add({std::to_string(i), node.kind, node.module, node.shapes,
               node.runs > 1 ? std::to_string(node.runs) : "", FormatSeconds(node.seconds),
               node.output_bytes > 0 ? FormatBytes(node.output_bytes) : "",
               FormatBytes(node.peak_bytes), FormatBytes(node.active_bytes),
               node.last_use ? std::to_string(*node.last_use) : ""});
  }
  std::cout << "\nNodes that give tensors, each run alone and without gradients\n"
            << table.Text() << "\nAll nodes together take " << FormatSeconds(Seconds(listing))
            << ", with a peak of " << FormatBytes(PeakBytes(listing)) << ".\n";
}

absl::Status ShowGraph(const ModelFlags& flags, const Context& context) {
  LOWTIDE_ASSIGN_OR_RETURN(ModelSetup setup, SetUp(flags, context));
  setup.trainer.forward_only = true;
  LOWTIDE_ASSIGN_OR_RETURN(const auto trainer, Trainer::Create(std::move(setup.trainer)));
  const bool measured = !flags.inputs.empty();
  LOWTIDE_ASSIGN_OR_RETURN(const Listing listing, trainer->List(measured));
  if (context.json) {
    PrintAsJson(trainer->Signature(), listing, measured);
    return absl::OkStatus();
  }
  std::cout << Printable(trainer->Signature()) << "\n\n";
  PrintIr(listing);
  if (measured) PrintMeasurements(listing);
  return absl::OkStatus();
}

}  // namespace

Work DefineGraph(CLI::App& app) {
  auto model = std::make_shared<ModelFlags>();
  AddModelFlags(app, model.get());
  return [model](const Context& context) { return ShowGraph(*model, context); };
}

}  // namespace lowtide::core
