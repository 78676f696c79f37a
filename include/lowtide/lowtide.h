// Lowtide for C++: name a memory budget, and get the same gradients inside it.
//
//   lowtide::Limit limit(lowtide::Options{.budget = "20GiB"});
//   module.to(torch::kCUDA);  // It need not fit.
//   for (auto& batch : *loader) {
//     optimizer.zero_grad();
//     Loss(module, batch).backward();
//     optimizer.step();
//   }
//
// Bad arguments and unreadable files throw std::invalid_argument, a budget that cannot be met
// throws BudgetError, and any other failure std::runtime_error.

#ifndef LOWTIDE_LOWTIDE_H_
#define LOWTIDE_LOWTIDE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace at {
class Tensor;
}  // namespace at

namespace lowtide {

namespace core {
struct Access;
class Limit;
struct Plan;
struct Profile;
}  // namespace core

class BudgetError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// What to swap and what to recompute, and when. Cheap to copy.
class Plan {
 public:
  static Plan Load(const std::string& path);
  void Save(const std::string& path) const;

  int64_t budget_bytes() const;
  // Predicted.
  int64_t peak_bytes() const;
  double step_seconds() const;

 private:
  friend struct core::Access;
  explicit Plan(std::shared_ptr<const core::Plan> data);

  std::shared_ptr<const core::Plan> data_;
};

// One measured step. Cheap to copy.
class Profile {
 public:
  // Also reads op times from a Chrome trace that torch.profiler wrote.
  static Profile Load(const std::string& path);
  void Save(const std::string& path) const;

  // Of the step without a plan.
  int64_t peak_bytes() const;
  double step_seconds() const;
  // The parameters' names, in the order that their gradients become ready.
  std::vector<std::string> gradient_order() const;
  // If ProfileStep timed ops alone: the share of the distinct ops that the cache already had.
  std::optional<double> op_cache_hit_rate() const { return op_cache_hit_rate_; }

  // The tables that `lowtide profile` prints, or with a plan those of `lowtide plan`.
  std::string Text(const std::optional<Plan>& plan = std::nullopt) const;
  // The tables of `lowtide diff`.
  std::string Diff(const Profile& after) const;
  // A page (.html), a Perfetto trace (.json) or the table of ops (.csv).
  void Report(const std::string& path, const std::optional<Plan>& plan = std::nullopt) const;

 private:
  friend struct core::Access;
  explicit Profile(std::shared_ptr<const core::Profile> data);

  std::shared_ptr<const core::Profile> data_;
  std::optional<double> op_cache_hit_rate_;
};

struct Options {
  // "20GiB", "50%" or "auto". May be left out if there is a plan.
  std::string budget = {};
  // The path of a saved plan, which skips the measuring.
  std::string plan = {};
  // The most to have on the host at once. By default, what the host can spare.
  std::string host_limit = {};
  // Where a CPU's swap file goes. By default, a temporary directory on a disk.
  std::string swap_dir = {};
  // Throw BudgetError after a step that was over the budget, where otherwise it warns once.
  bool strict = false;
  // "cpu", "cuda" or "cuda:N". By default, the GPU if the process is using one by the first step.
  std::string device = {};
};

// What a Limit and a Budget tell of their steps.
class Limited {
 public:
  // Each is empty until a step has been measured.
  std::optional<Profile> profile() const;
  std::optional<Plan> plan() const;
  // The highest peak of any step so far.
  int64_t peak_bytes() const;

 protected:
  explicit Limited(const Options& options);
  Limited(Limited&&) noexcept = default;
  Limited& operator=(Limited&&) noexcept = default;
  ~Limited() = default;

  std::shared_ptr<core::Limit> limit_;
};

// Limits the whole process for as long as it lives, and finds the steps by itself. A strict one
// throws from the first op after a step that was over the budget.
class Limit : public Limited {
 public:
  explicit Limit(const Options& options);
  Limit(const Limit&) = delete;
  Limit& operator=(const Limit&) = delete;
  ~Limit();
};

// Limits only the steps that the program marks.
class Budget : public Limited {
 public:
  class [[nodiscard]] Scope {
   public:
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    // Throws only for a strict budget, and never while another exception is under way.
    ~Scope() noexcept(false);

   private:
    friend class Budget;
    explicit Scope(core::Limit& limit);

    core::Limit& limit_;
    int exceptions_;
  };

  explicit Budget(const Options& options) : Limited(options) {}

  // Follows this thread, and the backward passes that it starts, until the end of the scope.
  Scope Step();
};

// Keeps the tensor's memory where it is for life. Otherwise an address is good for one step.
void Pin(const at::Tensor& tensor);

struct ProfileOptions {
  std::string mode = "memory";  // "time", "memory" or "swap".
  std::string host_limit = {};
  std::string swap_dir = {};
  std::string device = {};
  // Also benchmark each distinct op, in one more step. The times are cached on disk.
  bool ops_alone = false;
};

// Runs `step`, one whole training step, several times.
Profile ProfileStep(const std::function<void()>& step, const ProfileOptions& options = {});

struct PlanOptions {
  std::string strategy = "best";  // "best", "msps", "recompute" or "swap".
  std::string host_limit = {};    // By default, the profile's.
};

Plan MakePlan(const Profile& profile, const std::string& budget, const PlanOptions& options = {});

// How to merge gradients into all-reduce messages.
struct BucketAdvice {
  int64_t bucket_cap_mb = 0;  // The best for DistributedDataParallel.
  std::string text;           // The tables of `lowtide buckets`.
};

// For a link such as "50us" and "10GB/s", or for measured all-reduce seconds by message bytes.
BucketAdvice AdviseBuckets(const Profile& profile, const std::string& latency,
                           const std::string& bandwidth);
BucketAdvice AdviseBuckets(const Profile& profile, const std::map<int64_t, double>& seconds);

}  // namespace lowtide

#endif  // LOWTIDE_LOWTIDE_H_
