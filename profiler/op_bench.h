// Times ops alone: run again and again, with nothing else on the device.

#ifndef LOWTIDE_PROFILER_OP_BENCH_H_
#define LOWTIDE_PROFILER_OP_BENCH_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "profiler/op_cache.h"
#include "runtime/observer.h"

namespace lowtide::core {

// The median time that the device spends on one call of `work`, after a warm-up. What `work` throws
// passes through.
double TimeAlone(c10::Device device, const std::function<void()>& work);

// Watches one step, and times each op alone on its real arguments just before it runs. The step's
// results and random state stay as they would be, but its own times and memory mean nothing.
class OpBench : public Observer {
 public:
  // Before each step. The first call opens the cache at OpCache::DefaultPath().
  void Start(c10::Device device);

  // Sets Op::alone_seconds in the graph of another run of the step, as far as the two agree. It
  // stays 0 for an op that is not safe to repeat, such as a collective.
  void Fill(Graph& graph) const;

  // After Start.
  const OpCache& cache() const { return *cache_; }
  // The wall time that it has added: reading the cache, looking ops up and timing them.
  double spent_seconds() const { return spent_seconds_; }

  void BeforeKernel(const Call& call) override;
  void AfterOp(const SeenOp& seen) override { ops_.push_back({seen.signature, seconds_}); }

 private:
  struct TimedOp {
    uint64_t signature = 0;
    double seconds = 0;
  };

  c10::Device device_ = c10::kCPU;
  std::string device_name_;
  std::optional<OpCache> cache_;
  double spent_seconds_ = 0;
  double seconds_ = 0;  // Of the op that is running.
  std::vector<TimedOp> ops_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_OP_BENCH_H_
