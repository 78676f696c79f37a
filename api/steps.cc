// The public interface to running steps.

#include "api/steps.h"

#include <c10/util/Exception.h>

#include <exception>
#include <filesystem>

#include "api/access.h"
#include "base/units.h"
#include "graph/names.h"
#include "profiler/op_bench.h"
#include "profiler/profiler.h"
#include "report/progress.h"
#include "runtime/memory/device.h"
#include "runtime/memory/pager.h"

namespace lowtide {
namespace {

using core::Access;
using core::OrThrow;

void Warn(const std::string& message) { TORCH_WARN("Lowtide: ", message); }

core::Subject SubjectOn(const std::string& device) {
  core::Subject subject;
  subject.name = "a C++ step";
  if (!device.empty()) subject.device = OrThrow(core::OpenDevice(device));
  return subject;
}

}  // namespace

namespace core {

LimitOptions ParseOptions(const Options& options, const std::optional<lowtide::Plan>& plan) {
  LimitOptions parsed{.host_limit_bytes = ParseHostLimit(options.host_limit),
                      .swap_dir = options.swap_dir,
                      .strict = options.strict};
  if (plan) parsed.plan = Access::Data(*plan);
  if (!options.plan.empty()) parsed.plan = Access::Data(lowtide::Plan::Load(options.plan));
  if (!options.budget.empty() || !parsed.plan) parsed.budget = OrThrow(ParseBudget(options.budget));
  if (std::error_code ignored;
      !options.swap_dir.empty() && !std::filesystem::is_directory(options.swap_dir, ignored)) {
    throw std::invalid_argument("The swap directory " + options.swap_dir +
                                " does not exist. Make it, or name another.");
  }
  return parsed;
}

lowtide::Profile ProfileSubject(const std::function<void()>& step, const Subject& subject,
                                const lowtide::ProfileOptions& options) {
  const LimitsPaused paused;
  ProgressBar progress("Profiling");
  OpBench bench;
  const ProfileOptions parsed{.mode = OrThrow(ParseName<ProfileMode>(options.mode)),
                              .host_limit_bytes = ParseHostLimit(options.host_limit),
                              .swap_dir = options.swap_dir,
                              .progress = progress.Callback(),
                              .op_bench = options.ops_alone ? &bench : nullptr};
  lowtide::Profile profile = Access::Own(OrThrow(ProfileStep(step, subject, parsed)));
  if (options.ops_alone) {
    const OpCache& cache = bench.cache();
    if (!cache.status().ok()) Warn(std::string(cache.status().message()));
    Access::SetHitRate(profile, cache.stats().hit_rate());
  }
  return profile;
}

}  // namespace core

Limited::Limited(const Options& options) {
  core::LimitOptions parsed = core::ParseOptions(options, std::nullopt);
  parsed.warn = Warn;
  parsed.fail = [](const absl::Status& status) { OrThrow(status); };
  limit_ = OrThrow(core::Limit::Create(SubjectOn(options.device), std::move(parsed)));
}

std::optional<Profile> Limited::profile() const { return Access::Wrap(limit_->profile()); }
std::optional<Plan> Limited::plan() const { return Access::Wrap(limit_->plan()); }
int64_t Limited::peak_bytes() const { return limit_->peak_bytes(); }

Limit::Limit(const Options& options) : Limited(options) { OrThrow(limit_->Impose()); }
Limit::~Limit() { limit_->Remove(); }

void Pin(const at::Tensor& tensor) {
  if (tensor.has_storage()) core::Pager::Promise(tensor.storage(), core::Lease::kLife);
}

Budget::Scope Budget::Step() { return Scope(*limit_); }

Budget::Scope::Scope(core::Limit& limit) : limit_(limit), exceptions_(std::uncaught_exceptions()) {
  OrThrow(limit_.BeginStep());
}

Budget::Scope::~Scope() noexcept(false) {
  const absl::Status status = limit_.EndStep();
  if (std::uncaught_exceptions() == exceptions_) OrThrow(status);
}

Profile ProfileStep(const std::function<void()>& step, const ProfileOptions& options) {
  return core::ProfileSubject(step, SubjectOn(options.device), options);
}

}  // namespace lowtide
