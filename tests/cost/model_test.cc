// The learner, on made-up GPUs whose true times are a formula.

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "base/text.h"
#include "base/units.h"
#include "gmock/gmock.h"
#include "predict/cost/evaluate.h"
#include "tests/base/scratch.h"

namespace lowtide::core::cost {
namespace {

using ::testing::HasSubstr;

constexpr Settings kQuick = {.width = 24, .epochs = 20};

// Products run in whole tiles at 70% of the rate, and the device `slow` takes half as long again.
DataSet MadeUp(const std::vector<std::string>& devices, const std::string& slow = "") {
  const Cards cards = Cards::Load().value();
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto size = [&] { return std::llround(32 * std::pow(256, Uniform(random))); };
  const auto tiled = [](int64_t side) { return std::ceil(static_cast<double>(side) / 128) * 128; };
  std::vector<Measurement> rows;
  for (const std::string& device : devices) {
    const Card card = cards.Find(device).value();
    const double factor = device == slow ? 1.5 : 1;
    for (int i = 0; i < 500; ++i) {
      const int64_t m = size();
      const int64_t n = size();
      const int64_t k = size();
      const double flops = 2 * tiled(m) * static_cast<double>(n) * tiled(k);
      rows.push_back({device,
                      {"linear", "float32", {m, n, k}},
                      Timing::kCall,
                      factor * (15e-6 + flops / 0.7 / card.flops_per_second[0])});
      rows.push_back(
          {device,
           {"add", "float32", {m, n}},
           Timing::kCall,
           factor * (15e-6 + 12.0 * static_cast<double>(m * n) / 0.8 / card.bytes_per_second)});
    }
  }
  return MakeDataSet(rows, cards).value();
}

TEST(Network, GradientsMatchFiniteDifferences) {
  std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed)
  Network network = {Layer::Random(3, 11, random), Layer::Random(11, 9, random),
                     Layer::Random(9, 2, random)};
  Adapter adapter = {Layer::Random(3, 11, random), Layer::Random(9, 2, random)};
  Network gradient = {network[0].ZeroLike(), network[1].ZeroLike(), network[2].ZeroLike()};
  Adapter adapter_gradient = Adapter::Zero(network);
  Pass pass;
  const auto loss = [&] {
    const auto outputs = pass.Forward(network, &adapter, std::vector{0.5F, 0.0F, -1.0F});
    return outputs[0] - 2 * outputs[1];
  };
  const float base = loss();
  pass.Backward(network, &adapter, std::vector{1.0F, -2.0F}, &gradient, &adapter_gradient);
  const auto check = [&](Layer& layer, const Layer& slopes) {
    for (size_t i = 0; i < layer.weights.size(); ++i) {
      const float before = std::exchange(layer.weights[i], layer.weights[i] + 1e-3F);
      EXPECT_NEAR((loss() - base) / 1e-3, slopes.weights[i], 0.02);
      layer.weights[i] = before;
    }
  };
  for (size_t i = 0; i < network.size(); ++i) check(network[i], gradient[i]);
  check(adapter.first, adapter_gradient.first);
  check(adapter.last, adapter_gradient.last);
}

TEST(Terms, SharesAreTheDerivativesOfTheTotal) {
  const Terms terms{{3, 1, 5, 0.5, 2}};
  for (size_t i = 0; i < Terms::kCount; ++i) {
    Terms more = terms;
    more.seconds[i] *= 1 + 1e-6;
    EXPECT_NEAR((more.Total() / terms.Total() - 1) / 1e-6, terms.Shares()[i], 1e-5);
  }
}

TEST(Terms, OnlyAKernelThatUsesTheBandwidthGainsFromMore) {
  const Terms from{{0, 0.1, 1, 1e-9, 0}};
  const Terms to{{0, 0.1, 0.5, 1e-9, 0}};
  EXPECT_NEAR(Transfer(1, from, to), 0.5, 1e-3);
  EXPECT_NEAR(Transfer(10, from, to), 10, 0.01);
  EXPECT_DOUBLE_EQ(Transfer(3, from, from), 3);
  EXPECT_EQ(Transfer(0, from, to), 0);
}

TEST(Train, LearnsShapesThatItNeverSaw) {
  const Fitted fitted = TrainAndTest(MadeUp({"A100", "V100"}), kQuick);
  EXPECT_NEAR(static_cast<double>(fitted.errors.all.samples), 200, 50);
  EXPECT_LT(fitted.errors.all.percent(), 4);
  EXPECT_GT(fitted.errors.all.roofline_percent(), 40);
  int64_t taught = 0;
  for (const KnownDevice& device : fitted.model.devices) {
    for (const Coverage& coverage : device.coverage) taught += coverage.samples;
  }
  EXPECT_EQ(taught + fitted.errors.all.samples, 2000);
}

TEST(Train, CarriesOverToAnUnseenDeviceAndAdaptsToAnOddOne) {
  const UnseenDevices errors =
      LeaveDevicesOut(MadeUp({"A100", "V100", "A40", "P100"}, "P100"), kQuick, 100).value();
  EXPECT_LT(errors.unseen.by_device.at("NVIDIA A100-SXM4-80GB").percent(), 12);
  EXPECT_GT(errors.unseen.by_device.at("Tesla P100-PCIE-16GB").percent(), 25);
  EXPECT_LT(errors.adapted.by_device.at("Tesla P100-PCIE-16GB").percent(), 6);
  EXPECT_LE(errors.adapted.all.samples, 4 * 900);
  EXPECT_FALSE(LeaveDevicesOut(MadeUp({"A100"}), kQuick, 100).ok());
}

TEST(Train, AdaptingLeavesOtherDevicesAlone) {
  const DataSet known = MadeUp({"A100"});
  const Model model = Train(known, kQuick);
  const Model adapted = Adapt(model, MadeUp({"A40"}, "A40"));
  const Workload& work = known.samples[0].work;
  EXPECT_EQ(adapted.Seconds(work, known.cards[0], Timing::kCall),
            model.Seconds(work, known.cards[0], Timing::kCall));
}

TEST(Train, SearchMendsAPoorLearningRate) {
  const DataSet data = MadeUp({"A100"});
  const Settings poor = {.width = 8, .epochs = 4, .learning_rate = 1e-3};
  const Fitted best = Search(data, poor).value();
  EXPECT_GT(best.settings.learning_rate, poor.learning_rate);
  EXPECT_LT(best.errors.all.percent(), TrainAndTest(data, poor).errors.all.percent());
}

class ModelFile : public ScratchTest {
 protected:
  static std::string Saved(const Model& model) {
    EXPECT_TRUE(SaveModel(model, Path("model.json")).ok());
    return ReadText(Path("model.json")).value();
  }
};

TEST_F(ModelFile, TrainingRepeatsExactlyAndSurvivesSaving) {
  const DataSet data = MadeUp({"A100"});
  const Model model = Train(data, {.width = 8, .epochs = 2});
  EXPECT_NE(Saved(Train(data, {.width = 8, .epochs = 2, .seed = 1})), Saved(model));
  EXPECT_EQ(Saved(Train(data, {.width = 8, .epochs = 2})), Saved(model));
  EXPECT_EQ(LoadModel(Path("model.json")).value().network[0].weights, model.network[0].weights);
}

// The figure also pins the features' order and meaning, which the file's version stands for.
TEST_F(ModelFile, AVersionOneModelGivesTheSameTimes) {
  const Model model = LoadModel(TEST_DATA "/cost_model_v1.json").value();
  const Workload work = WorkloadOf({"linear", "float32", {500, 1000, 300}}).value();
  EXPECT_NEAR(model.Seconds(work, Cards::Load()->Find("T4").value(), Timing::kCall), 170.0266e-6,
              1e-9);
}

TEST_F(ModelFile, ADamagedOneIsRefused) {
  const std::string text = ReadText(TEST_DATA "/cost_model_v1.json").value();
  ASSERT_TRUE(
      WriteFile(Path("bad"), absl::StrReplaceAll(text, {{"\"outputs\": 5", "\"outputs\": 6"}}))
          .ok());
  EXPECT_THAT(std::string(LoadModel(Path("bad")).status().message()), HasSubstr("wrong size"));
  EXPECT_THAT(std::string(LoadModel(TEST_DATA "/profile_v1.json").status().message()),
              HasSubstr("cost model"));
}

TEST(ShippedModel, IsSmallAndStaysNearTheRooflineOnLargeOps) {
  EXPECT_LT(ShippedModel().size(), kMiB / 2);
  const Model model = LoadModel().value();
  const Cards cards = Cards::Load().value();
  for (const char* name : {"T4", "V100", "A100", "L4", "RTX 4090", "H100", "H200", "B200"}) {
    for (const OpShape& shape : {OpShape{"linear", "float16", {8192, 4096, 4096}},
                                 OpShape{"add", "float32", {16384, 4096}}}) {
      const Workload work = WorkloadOf(shape).value();
      const Card card = cards.Find(name).value();
      const double slowdown =
          model.Seconds(work, card, Timing::kDevice) / RooflineSeconds(work, card);
      EXPECT_GT(slowdown, 1) << name << " " << shape.op;
      EXPECT_LT(slowdown, 3) << name << " " << shape.op;
    }
  }
}

}  // namespace
}  // namespace lowtide::core::cost
