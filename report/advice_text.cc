#include "report/advice_text.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/units.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

std::string FormatRate(double per_second) {
  const int decimals = per_second < 9.995 ? 2 : per_second < 99.95 ? 1 : 0;
  return absl::StrFormat("%.*f/s", decimals, per_second);
}

std::string RoundBytes(double bytes) {
  return FormatBytes(std::llround(std::clamp(bytes, -0x1p62, 0x1p62)));
}

const std::optional<Estimate>& Contender(const Advice& advice, const MethodAdvice& method) {
  return advice.global_batch ? method.accumulated : method.best;
}

std::string Setting(const Advice& advice) {
  const Estimate& best = advice.best;
  std::string text =
      absl::StrCat("Use a ", advice.throughput_power > 1 ? "size" : "batch", " of ", best.batch);
  if (best.accumulation_steps > 1) {
    absl::StrAppend(&text, ", accumulated ", best.accumulation_steps, " times,");
  }
  const auto* planned =
      std::ranges::find(kPlannedMethods, advice.best_method, &PlannedMethod::name);
  if (planned != kPlannedMethods.end()) {
    absl::StrAppend(&text, " with a budget of ", FormatBytes(advice.budget_bytes), ", by ",
                    planned->strategy == Strategy::kBest   ? "swapping and recomputing"
                    : planned->strategy == Strategy::kSwap ? "swapping"
                                                           : "recomputing");
  } else if (advice.best_method == kNoMethod) {
    absl::StrAppend(&text, " with plain PyTorch");
  } else {
    absl::StrAppend(&text, " with ", advice.best_method);
  }
  return absl::StrCat(text, ": ", FormatBytes(best.peak_bytes), " at the peak, ",
                      FormatSeconds(best.step_seconds), " a step, ", FormatRate(best.throughput),
                      ".");
}

std::string Reason(const Advice& advice) {
  const std::optional<Estimate>& plain = Contender(advice, advice.methods.front());
  if (advice.best_method == kNoMethod) {
    double highest = 0;
    for (const MethodAdvice& method : advice.methods) {
      highest = std::max(highest, Contender(advice, method).value_or(Estimate()).throughput);
    }
    const double gain = highest / advice.best.throughput - 1;
    constexpr double kLeastShownGain = 1e-3;
    const char* verdict = "Saving memory will not make this model faster.";
    if (gain < kLeastShownGain) return verdict;
    return absl::StrCat(verdict, " The most that a method gains, ", FormatShare(gain, 1),
                        ", is within the error of the prediction.");
  }
  if (!plain) return "With plain PyTorch, no batch fits.";
  return absl::StrCat(
      "That is ", FormatShare(advice.best.throughput - plain->throughput, plain->throughput),
      " more throughput than plain PyTorch's best, at a size of ", plain->batch, ".");
}

// The powers of two, and the sizes at which something happens.
std::set<int64_t> RowBatches(const Advice& advice, const std::vector<int64_t>& also_at) {
  std::set<int64_t> batches(also_at.begin(), also_at.end());
  batches.insert(advice.measured_batches.begin(), advice.measured_batches.end());
  for (const MethodAdvice& method : advice.methods) {
    batches.insert({method.largest_batch, method.best ? method.best->batch : 0});
    for (const Estimate& estimate : method.estimates) {
      const bool round = std::has_single_bit(static_cast<uint64_t>(estimate.batch));
      if (round || estimate.batch > advice.methods.front().largest_batch) {
        batches.insert(estimate.batch);
      }
    }
  }
  return batches;
}

Table BatchTable(const Advice& advice, const std::vector<int64_t>& also_at) {
  const std::set<int64_t> batches = RowBatches(advice, also_at);
  Table table({Left("method"), Right("batch"), Right("peak"), Right("step"), Right("throughput"),
               Left("")});
  for (const MethodAdvice& method : advice.methods) {
    // While nothing has to be evicted, a plan changes nothing.
    const bool planned = method.name != kNoMethod && !method.user_measured;
    const int64_t same_up_to = planned ? advice.methods.front().largest_batch : 0;
    std::string name = method.name;
    for (const Estimate& estimate : method.estimates) {
      if (estimate.batch <= same_up_to || !batches.contains(estimate.batch)) continue;
      table.Add({std::exchange(name, ""), absl::StrCat(estimate.batch),
                 FormatBytes(estimate.peak_bytes), FormatSeconds(estimate.step_seconds),
                 FormatRate(estimate.throughput), estimate.fits ? "" : "does not fit"});
    }
  }
  return table;
}

Table MethodTable(const Advice& advice) {
  Table table({Left("method"), Right("largest batch"), Right("best batch"), Right("throughput"),
               Right("against none")});
  const std::optional<Estimate>& plain = advice.methods.front().best;
  for (const MethodAdvice& method : advice.methods) {
    if (!method.best) {
      table.Add({method.name, "-", "-", "-"});
      continue;
    }
    const bool compared = plain && method.name != kNoMethod;
    table.Add({method.name, absl::StrCat(method.largest_batch), absl::StrCat(method.best->batch),
               FormatRate(method.best->throughput),
               compared ? FormatChange(plain->throughput, method.best->throughput) : ""});
  }
  return table;
}

Table AccumulationTable(const Advice& advice) {
  Table table({Left("method"), Right("batch"), Right("times"), Right("peak"), Right("step"),
               Right("throughput")});
  for (const MethodAdvice& method : advice.methods) {
    if (const std::optional<Estimate>& way = method.accumulated) {
      table.Add({method.name, absl::StrCat(way->batch), absl::StrCat(way->accumulation_steps),
                 FormatBytes(way->peak_bytes), FormatSeconds(way->step_seconds),
                 FormatRate(way->throughput)});
    }
  }
  return table;
}

std::string PapayaSection(const Advice& advice) {
  Table table({Left("method"), Right("alpha"), Right("beta"), Right("gamma"), Right("delta"),
               Right("score"), Left("")});
  for (const MethodAdvice& method : advice.methods) {
    if (!method.lines) continue;
    const bool plain = method.name == kNoMethod;
    const std::string score =
        method.papaya_score ? RoundBytes(*method.papaya_score) + "/s" : "free";
    const char* verdict = method.above_papaya_point ? "above the point" : "below the point";
    table.Add({method.name, RoundBytes(method.lines->alpha_bytes),
               RoundBytes(method.lines->beta_bytes), FormatSeconds(method.lines->gamma_seconds),
               FormatSeconds(method.lines->delta_seconds), plain ? "" : score,
               plain ? "" : verdict});
  }
  return Section(absl::StrCat("As straight lines, ",
                              advice.papaya_point
                                  ? "the Papaya point is " + RoundBytes(*advice.papaya_point) + "/s"
                                  : "a step has no fixed time, and so no Papaya point"),
                 table);
}

}  // namespace

std::vector<std::string> Recommendation(const Advice& advice) {
  return {Setting(advice), Reason(advice)};
}

std::string AdviceText(const Advice& advice, const std::vector<int64_t>& also_at) {
  std::string text =
      absl::StrCat("Advice for ", Printable(advice.model), " on ", Printable(advice.machine),
                   ", predicted from ", absl::StrJoin(advice.measured_batches, ", "), "\n",
                   FormatBytes(advice.budget_bytes), " can be used");
  if (advice.fragmentation > 0) {
    absl::StrAppend(&text, ": ", FormatBytes(advice.memory_bytes), " less ",
                    FormatShare(advice.fragmentation, 1), " for fragmentation");
  }
  text += ".\n";
  if (advice.throughput_power > 1) {
    absl::StrAppend(&text, "Throughput counts the size to the power ", advice.throughput_power,
                    ", as the inputs do.\n");
  }
  absl::StrAppend(&text, Section("By batch size", BatchTable(advice, also_at)),
                  Section("By method", MethodTable(advice)),
                  Section(absl::StrCat("For a global batch of ", advice.global_batch.value_or(0)),
                          AccumulationTable(advice)),
                  PapayaSection(advice), "\n");
  for (const std::string& note : advice.notes)
    absl::StrAppend(&text, "Note: ", Printable(note), "\n");
  for (const std::string& line : Recommendation(advice))
    absl::StrAppend(&text, Printable(line), "\n");
  return text;
}

}  // namespace lowtide::core
