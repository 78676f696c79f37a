#include "predict/advice/papaya.h"

#include <algorithm>
#include <cmath>

namespace lowtide::core {
namespace {

// What throughput counts, in place of the batch size.
double Items(const Advice& advice, const Estimate& estimate) {
  return std::pow(static_cast<double>(estimate.batch), advice.throughput_power);
}

// The lines where they matter: from about half of the largest batch that fits up to it.
Lines TopLines(const Advice& advice, const MethodAdvice& method) {
  const std::vector<Estimate>& all = method.estimates;
  const auto from = [&](int64_t batch) {
    return std::ranges::lower_bound(all, batch, {}, &Estimate::batch);
  };
  const auto high = std::clamp(from(method.largest_batch), all.begin() + 1, all.end() - 1);
  const auto low = std::min(from(high->batch / 2), high - 1);
  const double run = Items(advice, *high) - Items(advice, *low);
  Lines lines{.alpha_bytes = static_cast<double>(high->peak_bytes - low->peak_bytes) / run,
              .gamma_seconds = (high->step_seconds - low->step_seconds) / run};
  lines.beta_bytes = static_cast<double>(low->peak_bytes) - lines.alpha_bytes * Items(advice, *low);
  lines.delta_seconds = low->step_seconds - lines.gamma_seconds * Items(advice, *low);
  return lines;
}

// A plan evicts only what the budget needs, so it has other slopes at each batch size. These are
// those of its fastest batch among the ones that need it.
std::optional<Lines> PlannedLines(const Advice& advice, const MethodAdvice& method, Lines lines) {
  const Estimate* fastest = nullptr;
  for (const Estimate& estimate : method.estimates) {
    if (!estimate.fits || estimate.batch <= advice.methods.front().largest_batch) continue;
    if (fastest == nullptr || estimate.throughput > fastest->throughput) fastest = &estimate;
  }
  if (fastest == nullptr) return std::nullopt;
  const double items = Items(advice, *fastest);
  lines.alpha_bytes = (static_cast<double>(fastest->peak_bytes) - lines.beta_bytes) / items;
  lines.gamma_seconds = (fastest->step_seconds - lines.delta_seconds) / items;
  return lines;
}

}  // namespace

void AddPapayaFigures(Advice& advice) {
  const Lines plain = TopLines(advice, advice.methods.front());
  advice.methods.front().lines = plain;
  const double room_bytes = static_cast<double>(advice.budget_bytes) - plain.beta_bytes;
  if (plain.delta_seconds > 0) advice.papaya_point = room_bytes / plain.delta_seconds;

  for (MethodAdvice& method : advice.methods) {
    if (method.name == kNoMethod) continue;
    method.lines =
        method.user_measured ? TopLines(advice, method) : PlannedLines(advice, method, plain);
    if (!method.lines) continue;
    const double saved_bytes = plain.alpha_bytes - method.lines->alpha_bytes;
    const double added_seconds = method.lines->gamma_seconds - plain.gamma_seconds;
    if (added_seconds > 0) method.papaya_score = saved_bytes / added_seconds;
    // The score against the point, multiplied out so that it holds for any signs.
    method.above_papaya_point = saved_bytes * plain.delta_seconds > added_seconds * room_bytes;
  }
}

}  // namespace lowtide::core
