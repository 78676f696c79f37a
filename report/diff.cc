#include "report/diff.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "graph/names.h"
#include "report/memory.h"
#include "report/modules.h"
#include "report/terminal.h"
#include "report/text.h"
#include "report/times.h"

namespace lowtide::core {
namespace {

constexpr size_t kChangeRows = 10;

using Side = double Change::*;

// Adds up amounts by name.
class Tally {
 public:
  template <typename Number>
  void Add(const std::string& name, Side side, Number amount) {
    if (amount == 0) return;
    const auto [place, is_new] = places_.try_emplace(name, changes_.size());
    if (is_new) changes_.push_back({.name = name});
    changes_[place->second].*side += static_cast<double>(amount);
  }

  std::vector<Change> LargestFirst() && {
    std::ranges::stable_sort(changes_, std::greater(), [](const Change& change) {
      return std::abs(change.after - change.before);
    });
    return std::move(changes_);
  }

 private:
  absl::flat_hash_map<std::string, size_t> places_;
  std::vector<Change> changes_;
};

bool BothTimed(const Profile& before, const Profile& after) {
  return !before.steps.empty() && !after.steps.empty();
}

std::vector<Change> PhaseChanges(const Profile& before, const Profile& after) {
  std::vector<Change> changes;
  for (const Phase phase : {Phase::kForward, Phase::kLoss, Phase::kBackward, Phase::kOptimizer}) {
    changes.push_back({.name = Name(phase)});
  }
  changes.push_back({.name = "step"});
  for (const auto& [profile, side] :
       {std::pair(&before, &Change::before), std::pair(&after, &Change::after)}) {
    for (const PhaseTime& time : PhaseTimes(*profile)) {
      (*std::ranges::find(changes, time.name, &Change::name)).*side =
          BothTimed(before, after) ? time.seconds.median : time.op_seconds;
    }
  }
  std::erase_if(changes,
                [](const Change& change) { return change.before == 0 && change.after == 0; });
  return changes;
}

std::string FormatWholeBytes(double bytes) { return FormatBytes(std::llround(bytes)); }

Table ChangeTable(const std::vector<Change>& changes, std::string (*format)(double)) {
  Table table({Left(""), Right("before"), Right("after"), Right("change"), Right("")});
  for (size_t i = 0; i < std::min(changes.size(), kChangeRows); ++i) {
    const auto& [name, before, after] = changes[i];
    table.Add({name, format(before), format(after),
               absl::StrCat(after > before ? "+" : "", format(after - before)),
               before == 0 ? "new" : FormatChange(before, after)});
  }
  return table;
}

std::vector<Change> Changed(std::vector<Change> changes) {
  std::erase_if(changes, [](const Change& change) { return change.before == change.after; });
  return changes;
}

}  // namespace

ProfileDiff Diff(const Profile& before, const Profile& after) {
  const bool with_memory = HasMemory(before.graph) && HasMemory(after.graph);
  Tally ops;
  Tally modules;
  Tally kinds;
  Tally saved;
  for (const auto& [profile, side] :
       {std::pair(&before, &Change::before), std::pair(&after, &Change::after)}) {
    for (const Op& op : profile->graph.ops) {
      ops.Add(absl::StrCat(Name(op.phase), " ", op.name), side, op.device_seconds);
    }
    for (const Module& module : RollUp(profile->graph).modules) {
      modules.Add(ModuleLabel(module.path), side, module.own.seconds());
      if (with_memory) saved.Add(ModuleLabel(module.path), side, module.own.saved_bytes);
    }
    if (!with_memory) continue;
    const Peak peak = DescribePeak(profile->graph);
    for (size_t kind = 0; kind < peak.by_kind.size(); ++kind) {
      kinds.Add(KindName(kind), side, peak.by_kind[kind]);
    }
  }

  ProfileDiff diff{.phase_seconds = PhaseChanges(before, after),
                   .op_seconds = std::move(ops).LargestFirst(),
                   .module_seconds = std::move(modules).LargestFirst(),
                   .peak_bytes = std::move(kinds).LargestFirst(),
                   .module_saved_bytes = std::move(saved).LargestFirst()};
  if (with_memory) {
    diff.peak_bytes.insert(diff.peak_bytes.begin(),
                           {.name = "peak",
                            .before = static_cast<double>(PeakBytes(before)),
                            .after = static_cast<double>(PeakBytes(after))});
  }
  return diff;
}

std::string DiffText(const Profile& before, const Profile& after) {
  const ProfileDiff diff = Diff(before, after);
  return absl::StrCat(
      "Before: ", Headline(before), "\nAfter:  ", Headline(after), "\n",
      Section(BothTimed(before, after) ? "Phases, median" : "Phases, time in ops",
              ChangeTable(diff.phase_seconds, FormatSeconds)),
      Section("Memory at the peak", ChangeTable(diff.peak_bytes, FormatWholeBytes)),
      Section("Ops whose time changed most", ChangeTable(Changed(diff.op_seconds), FormatSeconds)),
      Section("Modules whose own time changed most",
              ChangeTable(Changed(diff.module_seconds), FormatSeconds)),
      Section("Modules whose saved activations changed most",
              ChangeTable(Changed(diff.module_saved_bytes), FormatWholeBytes)));
}

}  // namespace lowtide::core
