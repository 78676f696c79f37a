// How long planning takes and how good the plans are.
//
//   planner_speed               made-up steps of 5,000 and 50,000 ops; fails if a target is missed
//   planner_speed PROFILE...    each strategy at several budgets

#include <sys/resource.h>

#include <cstdint>
#include <ctime>
#include <span>
#include <string>

#include "absl/strings/str_format.h"
#include "base/units.h"
#include "graph/format.h"
#include "graph/names.h"
#include "planner/planner.h"
#include "tests/planner/synthetic.h"

namespace lowtide::core {
namespace {

// Processor time, which other work on the machine does not add to.
double CpuSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

int64_t MostResidentBytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kKiB;
}

// Prints one row. Returns whether there was a plan within `most_seconds`.
bool Measure(const std::string& name, const Profile& profile, int percent, Strategy strategy,
             double most_seconds) {
  const double start = CpuSeconds();
  const absl::StatusOr<Plan> plan = MakePlan(
      profile,
      {.budget_bytes = PeakBytes(profile) * percent / 100, .strategy = strategy, .settle = true});
  const double seconds = CpuSeconds() - start;
  if (!plan.ok()) {
    absl::PrintF("%s: %s\n", name, plan.status().message());
    return false;
  }
  const auto added = [&](double time) { return 100 * (time / plan->unplanned_step_seconds - 1); };
  absl::PrintF(
      "%-16s %6d %-10s %5d%% %6.1f%% %7.2f%% %7.2f%% %10s %8.2f s\n", name,
      profile.graph.ops.size(), Name(strategy), percent,
      100.0 * static_cast<double>(plan->peak_bytes) / static_cast<double>(PeakBytes(profile)),
      added(plan->step_seconds), added(plan->lower_bound_seconds), FormatBytes(plan->host_bytes),
      seconds);
  return seconds < most_seconds;
}

bool MeetsTargets() {
  bool met = true;
  const auto measure = [&met](const char* name, const Profile& profile, double most_seconds) {
    for (const int percent : {90, 50, 25}) {
      met = Measure(name, profile, percent, Strategy::kBest, most_seconds) && met;
    }
  };
  measure("classifier", Transformer(97, /*language_model=*/false), 1);
  measure("language model", Transformer(97, /*language_model=*/true), 1);
  measure("resnet", ResNet(49), 1);
  measure("classifier", Transformer(965, /*language_model=*/false), 15);
  absl::PrintF("Most memory in use: %s\n", FormatBytes(MostResidentBytes()));
  return met && MostResidentBytes() < kGiB;
}

bool CompareStrategies(const std::string& path) {
  const absl::StatusOr<Profile> profile = LoadProfile(path);
  if (!profile.ok()) {
    absl::PrintF("%s\n", profile.status().message());
    return false;
  }
  bool planned = true;
  for (const int percent : {90, 50, 30, 20}) {
    for (const Strategy strategy : {Strategy::kBest, Strategy::kMsps, Strategy::kRecompute}) {
      planned =
          Measure(path.substr(path.rfind('/') + 1), *profile, percent, strategy, 1e9) && planned;
    }
  }
  return planned;
}

}  // namespace
}  // namespace lowtide::core

int main(int argc, char** argv) {
  absl::PrintF("%-16s %6s %-10s %6s %7s %8s %8s %10s %10s\n", "step", "ops", "strategy", "budget",
               "peak", "slower", "bound", "swapped", "planning");
  bool passed = argc > 1 || lowtide::core::MeetsTargets();
  for (const char* path : std::span(argv, argc).subspan(1)) {
    passed = lowtide::core::CompareStrategies(path) && passed;
  }
  return passed ? 0 : 1;
}
