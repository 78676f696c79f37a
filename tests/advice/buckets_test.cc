#include "predict/buckets.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "tests/report/example.h"

namespace lowtide::core {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

// Bit i of `cuts` says that a message ends with gradient i; the last gradient always ends one.
double ExposedSeconds(const GradientOrder& order, const AllReduceCost& cost, uint32_t cuts) {
  double link_free = 0;
  double waiting_bytes = 0;
  for (size_t i = 0; i < order.gradients.size(); ++i) {
    waiting_bytes += static_cast<double>(order.gradients[i].bytes);
    if (((cuts >> i) & 1U) == 0 && i + 1 < order.gradients.size()) continue;
    link_free = std::max(link_free, order.gradients[i].ready_seconds) + cost.startup_seconds +
                (cost.seconds_per_byte * waiting_bytes);
    waiting_bytes = 0;
  }
  return std::max(0.0, link_free - order.backward_seconds);
}

GradientOrder EvenOrder(const std::vector<int64_t>& mibs) {
  GradientOrder order;
  for (const int64_t mib : mibs) {
    order.backward_seconds += 1e-3;
    order.gradients.push_back(
        {.name = "", .bytes = mib * kMiB, .ready_seconds = order.backward_seconds});
  }
  return order;
}

TEST(Buckets, GradientTimesCountFromTheStartOfBackward) {
  const auto order = OrderGradients(ExampleProfile(2));
  ASSERT_TRUE(order.ok());
  const auto near = [](double seconds) { return DoubleNear(seconds, 1e-12); };
  EXPECT_THAT(order->gradients,
              ElementsAre(FieldsAre("net.1.weight", kMiB, near(2e-3), near(2e-3)),
                          FieldsAre("net.0.weight", kMiB, near(4e-3), near(2e-3))));
  EXPECT_THAT(order->backward_seconds, near(4e-3));
  EXPECT_FALSE(OrderGradients(Profile()).ok());
}

TEST(Buckets, TheOptimalMergingEqualsExhaustiveSearch) {
  std::mt19937 random(1);
  // Over four decades, and sometimes nothing, so that each cost in turn decides and ties occur.
  const auto draw = [&random](double most) {
    return random() % 6 == 0
               ? 0
               : most * std::pow(10, std::uniform_real_distribution(-4.0, 0.0)(random));
  };
  for (int trial = 0; trial < 3000; ++trial) {
    GradientOrder order;
    const uint32_t count = 1 + (random() % 10);
    for (uint32_t i = 0; i < count; ++i) {
      order.backward_seconds += draw(1e-2);
      order.gradients.push_back(
          {.name = "", .bytes = std::llround(draw(1e8)), .ready_seconds = order.backward_seconds});
    }
    order.backward_seconds += draw(1e-4);
    const AllReduceCost cost{.startup_seconds = draw(1e-2), .seconds_per_byte = draw(1e-8)};
    double best = std::numeric_limits<double>::infinity();
    for (uint32_t cuts = 0; cuts < 1U << (count - 1); ++cuts)
      best = std::min(best, ExposedSeconds(order, cost, cuts));

    const auto advice = AdviseBuckets(order, cost);
    ASSERT_TRUE(advice.ok());
    uint32_t cuts = 0;
    for (const size_t end : advice->optimal.ends) cuts |= 1U << (end - 1);
    ASSERT_NEAR(ExposedSeconds(order, cost, cuts), best, 1e-12) << "trial " << trial;
    ASSERT_NEAR(advice->optimal.exposed_seconds, best, 1e-12);
    ASSERT_NEAR(advice->per_layer.exposed_seconds, ExposedSeconds(order, cost, ~0U), 1e-12);
    ASSERT_NEAR(advice->single.exposed_seconds, ExposedSeconds(order, cost, 0), 1e-12);
  }
}

TEST(Buckets, DdpClosesABucketWithTheGradientThatFillsIt) {
  const auto advice = AdviseBuckets(EvenOrder({2, 10, 10, 10, 25, 3}), {});
  ASSERT_TRUE(advice.ok());
  EXPECT_THAT(advice->ddp_default.ends, ElementsAre(1, 4, 5, 6));
}

TEST(Buckets, TheBestCapFollowsTheCost) {
  const GradientOrder order = EvenOrder(std::vector<int64_t>(8, 4));
  EXPECT_EQ(AdviseBuckets(order, {.startup_seconds = 1})->best_cap_mb, 32);
  EXPECT_EQ(AdviseBuckets(order, {.seconds_per_byte = 1e-10})->best_cap.exposed_seconds,
            AdviseBuckets(order, {.seconds_per_byte = 1e-10})->optimal.exposed_seconds);
  EXPECT_EQ(AdviseBuckets(order, {.seconds_per_byte = 1e-9})->best_cap_mb, 4);
  EXPECT_FALSE(AdviseBuckets(order, {.startup_seconds = NAN}).ok());
}

TEST(Buckets, ACostIsReadAsPeopleWriteIt) {
  const auto expected = FieldsAre(DoubleNear(50e-6, 1e-15), DoubleNear(8e-11, 1e-20));
  for (const char* latency : {"50us", "50 \u00b5s", "0.05 MS", "5e-5s", "50usec"}) {
    EXPECT_THAT(ParseAllReduceCost(latency, "12.5GB/s").value(), expected) << latency;
  }
  for (const char* bandwidth :
       {"12.5 GB", "12,5 GBps", "100Gb/s", "100 Gbps", "100 gbit/s", "12.5e9"}) {
    EXPECT_THAT(ParseAllReduceCost("50us", bandwidth).value(), expected) << bandwidth;
  }
  for (const char* latency : {"50", "-1ms", "nans", "infs", "soon"}) {
    EXPECT_FALSE(ParseAllReduceCost(latency, "1GB/s").ok()) << latency;
  }
  for (const char* bandwidth : {"10", "10 gb/s", "0GB/s", "fast"}) {
    EXPECT_FALSE(ParseAllReduceCost("0", bandwidth).ok()) << bandwidth;
  }
}

TEST(Buckets, TheFitFindsASmallStartupCostBesideNoisyLargeMessages) {
  std::vector<AllReduceSample> samples;
  for (int power = 8; power <= 30; ++power) {
    const int64_t bytes = int64_t{1} << power;
    const double noise = power % 2 == 0 ? 1.03 : 0.97;
    samples.push_back({bytes, noise * (20e-6 + (1e-10 * static_cast<double>(bytes)))});
  }
  EXPECT_THAT(*FitAllReduce(samples),
              FieldsAre(DoubleNear(20e-6, 0.4e-6), DoubleNear(1e-10, 2e-12)));
}

TEST(Buckets, TheFitIsNeverNegativeAndNeedsTwoSizes) {
  using Samples = std::vector<AllReduceSample>;
  EXPECT_THAT(*FitAllReduce(Samples{{1, 2}, {2, 1}}), FieldsAre(DoubleNear(1.2, 1e-12), 0));
  EXPECT_THAT(*FitAllReduce(Samples{{1, 1}, {2, 4}}), FieldsAre(0, DoubleNear(1.2, 1e-12)));
  EXPECT_FALSE(FitAllReduce(Samples{}).ok());
  EXPECT_FALSE(FitAllReduce(Samples{{8, 1}, {8, 2}}).ok());
  EXPECT_FALSE(FitAllReduce(Samples{{8, 1}, {9, 0}}).ok());
}

}  // namespace
}  // namespace lowtide::core
