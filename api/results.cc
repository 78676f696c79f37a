// The public interface to profiles and plans. None of it needs a device.

#include "api/access.h"
#include "base/units.h"
#include "graph/format.h"
#include "graph/names.h"
#include "lowtide/lowtide.h"
#include "planner/planner.h"
#include "predict/buckets.h"
#include "report/diff.h"
#include "report/gradients.h"
#include "report/report.h"
#include "report/shortfall.h"
#include "report/terminal.h"
#include "report/torch_trace.h"

namespace lowtide {
namespace {

using core::Access;
using core::OrThrow;

BucketAdvice Advise(const Profile& profile, const core::AllReduceCost& cost) {
  const core::GradientOrder order = OrThrow(core::OrderGradients(*Access::Data(profile)));
  const core::BucketAdvice advice = OrThrow(core::AdviseBuckets(order, cost));
  return {.bucket_cap_mb = advice.best_cap_mb,
          .text = core::GradientOrderText(order, &advice) + "\n" +
                  core::BucketAdviceText(order, cost, advice)};
}

}  // namespace

void core::OrThrow(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsResourceExhausted(status)) throw BudgetError(message);
  if (absl::IsInvalidArgument(status) || absl::IsNotFound(status)) {
    throw std::invalid_argument(message);
  }
  throw std::runtime_error(message);
}

std::optional<int64_t> core::ParseHostLimit(const std::string& text) {
  if (text.empty()) return std::nullopt;
  return OrThrow(ParseBytes(text));
}

Plan::Plan(std::shared_ptr<const core::Plan> data) : data_(std::move(data)) {}

Plan Plan::Load(const std::string& path) { return Access::Own(OrThrow(core::LoadPlan(path))); }

void Plan::Save(const std::string& path) const { OrThrow(core::SavePlan(*data_, path)); }

int64_t Plan::budget_bytes() const { return data_->budget_bytes; }

int64_t Plan::peak_bytes() const { return data_->peak_bytes; }

double Plan::step_seconds() const { return data_->step_seconds; }

Profile::Profile(std::shared_ptr<const core::Profile> data) : data_(std::move(data)) {}

Profile Profile::Load(const std::string& path) {
  return Access::Own(OrThrow(core::LoadProfileOrTrace(path)));
}

void Profile::Save(const std::string& path) const { OrThrow(core::SaveProfile(*data_, path)); }

int64_t Profile::peak_bytes() const { return core::PeakBytes(*data_); }

double Profile::step_seconds() const { return core::StepSeconds(*data_); }

std::vector<std::string> Profile::gradient_order() const {
  std::vector<std::string> names;
  names.reserve(data_->gradients.size());
  for (const core::GradientReady& gradient : data_->gradients) names.push_back(gradient.name);
  return names;
}

std::string Profile::Text(const std::optional<Plan>& plan) const {
  return plan ? core::PlanText(*data_, *Access::Data(*plan)) : core::ProfileText(*data_);
}

std::string Profile::Diff(const Profile& after) const {
  return core::DiffText(*data_, *after.data_);
}

void Profile::Report(const std::string& path, const std::optional<Plan>& plan) const {
  OrThrow(core::WriteReport(*data_, plan ? Access::Data(*plan).get() : nullptr, path));
}

Plan MakePlan(const Profile& profile, const std::string& budget, const PlanOptions& options) {
  const core::Profile& data = *Access::Data(profile);
  const core::BudgetSpec spec = OrThrow(core::ParseBudget(budget));
  return Access::Own(OrThrow(core::PlanOrExplain(
      data, {.budget_bytes = spec.Resolve(core::PeakBytes(data), data.device.capacity_bytes),
             .strategy = OrThrow(core::ParseName<core::Strategy>(options.strategy)),
             .host_limit_bytes = core::ParseHostLimit(options.host_limit)})));
}

BucketAdvice AdviseBuckets(const Profile& profile, const std::string& latency,
                           const std::string& bandwidth) {
  return Advise(profile, OrThrow(core::ParseAllReduceCost(latency, bandwidth)));
}

BucketAdvice AdviseBuckets(const Profile& profile, const std::map<int64_t, double>& seconds) {
  std::vector<core::AllReduceSample> samples;
  samples.reserve(seconds.size());
  for (const auto& [bytes, time] : seconds) samples.push_back({bytes, time});
  return Advise(profile, OrThrow(core::FitAllReduce(samples)));
}

}  // namespace lowtide
