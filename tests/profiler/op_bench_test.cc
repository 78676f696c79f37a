#include "profiler/op_bench.h"

#include <ATen/Context.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "profiler/profiler.h"

namespace lowtide::core {
namespace {

// All that `options` leaves behind of steps that draw, write in place and keep running statistics.
std::vector<at::Tensor> StateAfter(const ProfileOptions& options) {
  at::manual_seed(0);
  const at::Tensor weight = at::randn({4}).requires_grad_();
  const at::Tensor mean = at::ones({4});
  const at::Tensor variance = at::ones({4});
  const auto step = [&] {
    const at::Tensor x = at::batch_norm(at::randn({8, 4}).mul_(2), weight, {}, mean, variance,
                                        /*training=*/true, 0.1, 1e-5, /*cudnn_enabled=*/false);
    at::dropout(x, 0.5, /*train=*/true).sum().backward();
  };
  Subject subject;
  subject.device = c10::kCPU;
  EXPECT_TRUE(ProfileStep(step, subject, options).ok());
  return {weight.grad(), mean, variance, at::rand({4})};
}

TEST(OpBench, LeavesResultsAndTheRandomStateAlone) {
  const std::string folder = testing::TempDir() + "op-bench-" + std::to_string(getpid());
  setenv("LOWTIDE_CACHE_DIR", folder.c_str(), 1);
  OpBench bench;
  const std::vector<at::Tensor> timed = StateAfter({.timed_steps = 0, .op_bench = &bench});
  const std::vector<at::Tensor> plain = StateAfter({.warmup_steps = 3, .timed_steps = 0});
  std::filesystem::remove(OpCache::DefaultPath());
  std::filesystem::remove(folder);
  EXPECT_GT(bench.cache().stats().misses, 5);
  for (size_t i = 0; i < plain.size(); ++i) EXPECT_TRUE(timed[i].equal(plain[i])) << i;
}

}  // namespace
}  // namespace lowtide::core
