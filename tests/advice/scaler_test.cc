#include "predict/scale/scaler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>

#include "graph/check.h"
#include "tests/advice/example.h"

namespace lowtide::core {
namespace {

using ::testing::ElementsAre;

std::vector<Sample> SamplesOf(const std::function<double(double)>& law) {
  return {{4, law(4)}, {8, law(8)}, {12, law(12)}};
}

std::vector<int64_t> Peaks(const Profile& profile) {
  std::vector<int64_t> peaks;
  peaks.reserve(profile.graph.ops.size());
  for (const Op& op : profile.graph.ops) peaks.push_back(op.peak_bytes);
  return peaks;
}

double TimeRatio(const Profile& predicted, const Profile& truth) {
  return StepSeconds(predicted) / StepSeconds(truth);
}

TEST(Growth, FindsTheLawsThatShapesFollow) {
  const std::vector<std::function<double(double)>> laws = {
      [](double) { return 7; },
      [](double x) { return 512 * x; },
      [](double x) { return x / 2 - 1; },
      [](double x) { return x * (x - 1); },
      [](double x) { return x * x / 16 + 1; },
      [](double x) { return 3 * (x - 2) * (x - 2); },
      [](double x) { return x * x * x / 8; },
      [](double x) { return (x + 2) * (x + 2) * (x + 2); }};
  for (const auto& law : laws) {
    const std::optional<Growth> growth = FitExactly(SamplesOf(law));
    ASSERT_TRUE(growth) << law(96);
    EXPECT_NEAR(growth->At(96), law(96), 1e-3);
  }
}

TEST(Growth, TakesNoRoundedLineForACurve) {
  EXPECT_FALSE(FitExactly(SamplesOf([](double x) { return std::floor(x / 3); })));
}

TEST(Growth, ASteepTailDoesNotReachZeroAtSmallSizes) {
  const Growth growth = FitTail(SamplesOf([](double x) { return x < 12 ? 40 : 400; }), 1);
  EXPECT_DOUBLE_EQ(growth.At(6), 40);
  EXPECT_DOUBLE_EQ(growth.At(1), 10);
}

TEST(Growth, ATailFollowsTheSteepestLineAndNeverFalls) {
  const auto hinge = [](double x) { return std::max(70.0, 10 * x); };
  EXPECT_DOUBLE_EQ(FitTail(SamplesOf(hinge), 1).At(96), 960);
  EXPECT_DOUBLE_EQ(FitTail(SamplesOf([](double x) { return 100 - x; }), 1).At(96), 88);
  const auto parabola = [](double x) { return 50 + 3 * x + x * x; };
  EXPECT_NEAR(FitTail(SamplesOf(parabola), 2).At(96), parabola(96), 1e-6);
}

TEST(ShapeLaws, AStrideKeepsDimensionsWhole) {
  ShapeLaws laws;
  const ShapeLaws::Shape shape = laws.Fit({{32, {3, 2, 4}}, {64, {3, 4, 16}}, {96, {3, 6, 36}}});
  EXPECT_THAT(laws.At(shape, 320), ElementsAre(3, 20, 400));
  EXPECT_EQ(laws.Degree(shape), 3);
  EXPECT_EQ(laws.stride(), 16);
}

TEST(ShapeLaws, ATensorSeenOnceDoesNotGrowItsHeads) {
  ShapeLaws laws;
  laws.Fit({{4, {4, 12, 400}}, {8, {8, 12, 800}}, {12, {12, 12, 1200}}});
  EXPECT_THAT(laws.At(laws.Fit({{12, {12, 12, 1200, 5}}}), 96), ElementsAre(96, 12, 9600, 5));
}

TEST(Scaler, GivesTheMemoryOfEveryOpToTheByte) {
  for (const Example& model :
       {Example(), Example{.pair_bytes = 64 * kKiB}, Example{.device = "cuda"},
        Example{.copies_above = 4}, Example{.copies_above = 8}}) {
    const Profile predicted = Scaler(model.Probes()).At(96);
    EXPECT_EQ(CheckProfile(predicted), absl::OkStatus());
    EXPECT_EQ(Peaks(predicted), Peaks(model(96))) << model.copies_above;
  }
}

TEST(Scaler, FollowsThePeakToAnotherOp) {
  const Example model{.weight_bytes = 256 * kMiB};
  const auto peak_op = [](const Profile& profile) {
    const std::vector<int64_t> peaks = Peaks(profile);
    return std::ranges::max_element(peaks) - peaks.begin();
  };
  ASSERT_NE(peak_op(model(12)), peak_op(model(400)));
  EXPECT_EQ(PeakBytes(Scaler(model.Probes()).At(400)), PeakBytes(model(400)));
}

TEST(Scaler, DoesNotMultiplyTheSlackOfAGpusAllocator) {
  const Example model{.device = "cuda"};
  std::vector<Probe> probes = model.Probes();
  for (Op& op : probes.back().profile.graph.ops) {
    for (int64_t* bytes : {&op.start_bytes, &op.peak_bytes, &op.end_bytes}) *bytes += 3 * kMiB;
  }
  EXPECT_NEAR(PeakBytes(Scaler(probes).At(960)), PeakBytes(model(960)), 3 * kMiB);
}

TEST(Scaler, KeepsFixedTimeApartFromTimeThatGrows) {
  for (const int64_t pair_bytes : {int64_t{0}, 64 * kKiB}) {
    const Example model{.pair_bytes = pair_bytes, .fixed_seconds = 0.01, .host_seconds = 1e-4};
    EXPECT_NEAR(TimeRatio(Scaler(model.Probes()).At(96), model(96)), 1, 0.02) << pair_bytes;
  }
}

TEST(Scaler, SeesTheDeviceBehindASlowHost) {
  const Example model{.device = "cuda", .host_seconds = 4e-4};
  ASSERT_LT(StepSeconds(model(12)), 1.05 * StepSeconds(model(4)));
  ASSERT_GT(StepSeconds(model(96)), 3 * StepSeconds(model(12)));
  const Scaler scaler(model.Probes());
  for (const int64_t batch : {8, 24, 96}) {
    EXPECT_NEAR(TimeRatio(scaler.At(batch), model(batch)), 1, 0.02) << batch;
  }
}

TEST(Scaler, TellsHostTimeThatGrowsFromInterruptions) {
  const auto loading = [](const char* device, int64_t batch) {
    Profile profile = Example{.device = device, .host_seconds = 1e-5}(batch);
    profile.graph.ops[0].host_seconds += 1e-3 * static_cast<double>(batch);
    profile.steps = {Replay(profile)};
    return Probe{batch, std::move(profile)};
  };
  for (const char* device : {"cpu", "cuda"}) {
    const Scaler scaler(std::vector{loading(device, 4), loading(device, 8), loading(device, 12)});
    EXPECT_TRUE(scaler.launches().grows());
    EXPECT_NEAR(TimeRatio(scaler.At(96), loading(device, 96).profile), 1, 0.05) << device;
  }
  const Example model{.host_seconds = 1e-5};
  std::vector<Probe> probes = model.Probes();
  for (Probe& probe : probes) {
    probe.profile.graph.ops[probe.batch].host_seconds += 1e-3 * static_cast<double>(probe.batch);
  }
  EXPECT_NEAR(TimeRatio(Scaler(probes).At(96), model(96)), 1, 0.02);
}

TEST(Scaler, PoolsLikeOpsAgainstNoiseAndStalls) {
  const Example model{.device = "cuda", .layers = 24};
  for (uint32_t seed = 0; seed < 10; ++seed) {
    std::mt19937 random(seed);
    std::vector<Probe> probes = model.Probes();
    for (Probe& probe : probes) {
      for (Op& op : probe.profile.graph.ops) {
        op.device_seconds *= std::uniform_real_distribution(0.9, 1.1)(random);
        if (random() % 50 == 0) op.device_seconds += 5e-3;
      }
    }
    EXPECT_NEAR(TimeRatio(Scaler(probes).At(96), model(96)), 1, 0.05) << seed;
  }
}

}  // namespace
}  // namespace lowtide::core
