// The public interface to running steps.

#include "api/steps.h"

#include <c10/util/Exception.h>

#include <exception>
#include <filesystem>

#include "api/access.h"
#include "graph/names.h"
#include "graph/units.h"
#include "profiler/op_bench.h"
#include "profiler/profiler.h"
#include "report/progress.h"
#include "runtime/device.h"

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

GovernorOptions ParseOptions(const Options& options, const std::optional<lowtide::Plan>& plan) {
  GovernorOptions parsed{.host_limit_bytes = ParseHostLimit(options.host_limit),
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

struct Budget::State {
  core::Subject subject;
  core::GovernorOptions options;
  std::unique_ptr<core::Governor> governor;  // From the first step on, when the device is known.
};

Budget::Budget(const Options& options) : state_(std::make_unique<State>()) {
  state_->subject = SubjectOn(options.device);
  state_->options = core::ParseOptions(options, std::nullopt);
  state_->options.warn = Warn;
}

Budget::Budget(Budget&&) noexcept = default;
Budget& Budget::operator=(Budget&&) noexcept = default;
Budget::~Budget() = default;

Budget::Scope Budget::Step() {
  if (!state_->governor) {
    state_->governor = OrThrow(core::Governor::Create(state_->subject, state_->options));
  }
  return Scope(*state_->governor);
}

std::optional<Profile> Budget::profile() const {
  return Access::Wrap(state_->governor ? state_->governor->profile() : nullptr);
}

std::optional<Plan> Budget::plan() const {
  return Access::Wrap(state_->governor ? state_->governor->plan() : state_->options.plan);
}

int64_t Budget::peak_bytes() const { return state_->governor ? state_->governor->peak_bytes() : 0; }

Budget::Scope::Scope(core::Governor& governor)
    : governor_(governor), exceptions_(std::uncaught_exceptions()) {
  OrThrow(governor_.BeginStep());
}

Budget::Scope::~Scope() noexcept(false) {
  const absl::Status status = governor_.EndStep();
  if (std::uncaught_exceptions() == exceptions_) OrThrow(status);
}

Profile ProfileStep(const std::function<void()>& step, const ProfileOptions& options) {
  return core::ProfileSubject(step, SubjectOn(options.device), options);
}

}  // namespace lowtide
