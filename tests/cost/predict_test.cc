#include "predict/predict.h"

#include <string>

#include "absl/strings/str_join.h"
#include "base/units.h"
#include "gmock/gmock.h"
#include "graph/format.h"

namespace lowtide::core::cost {
namespace {

using ::testing::HasSubstr;

// Eight ops that each take `seconds` on an H100. They list no values, so their arguments count.
Profile Repeated(const std::string& name, const std::string& operand, double seconds) {
  Profile profile;
  profile.device = {"cuda", "NVIDIA H100 80GB HBM3", 79 * kGiB, kGiB, {50e9, 50e9, 1e-5}};
  profile.mode = ProfileMode::kTime;
  Op op;
  op.name = name;
  op.arguments.assign(2, ParseTensorType(operand).value());
  op.device_seconds = seconds;
  op.host_seconds = 1e-5;
  profile.graph.ops.assign(8, op);
  return profile;
}

// 805 MB at 3 TB/s, and 1.1 TFLOP at 700 TFLOP/s.
Profile Adds() { return Repeated("aten::add_", "f32[16384,4096]", 268e-6); }
Profile Products() { return Repeated("aten::mm", "bf16[8192,8192]", 1.57e-3); }

absl::StatusOr<Profile> For(const Profile& measured, const Target& target) {
  static const Model kModel = LoadModel().value();
  return Predict(measured, target, kModel, Cards::Load().value());
}

double Slowdown(const Profile& measured, const Target& target) {
  return StepSeconds(For(measured, target).value()) / StepSeconds(measured);
}

std::string Notes(const Profile& measured, const Target& target) {
  return absl::StrJoin(For(measured, target).value().prediction.value_or(Prediction{}).caveats,
                       " ");
}

TEST(Predict, TheSameDeviceGivesTheMeasuredStep) {
  Profile measured = Products();
  measured.steps = {{.forward_seconds = 0.014}};
  EXPECT_NEAR(Slowdown(measured, {.device = "H100"}), 1, 1e-9);
}

TEST(Predict, BandwidthHelpsWhatItBounds) {
  EXPECT_NEAR(Slowdown(Adds(), {.device = "H200"}), 3350.0 / 4800, 0.06);
  EXPECT_NEAR(Slowdown(Products(), {.device = "H200"}), 1, 0.03);
  // 1.2 GB in a millisecond leaves most of the bandwidth idle.
  const Profile norms = Repeated("aten::native_batch_norm", "bf16[256,256,56,56]", 1e-3);
  EXPECT_NEAR(Slowdown(norms, {.device = "H200"}), 1, 0.05);
  EXPECT_NEAR(Slowdown(Products(), {.device = "A100"}), 989.5 / 312, 0.4);
}

TEST(Predict, AFloat32ProductThatWasTooFastIsTf32) {
  const std::string arguments = "f32[8192,8192]";
  // An RTX 4090 is ahead of an H100 in float32, and far behind in TF32.
  EXPECT_LT(Slowdown(Repeated("aten::mm", arguments, 22e-3), {.device = "4090"}), 1.5);
  EXPECT_GT(Slowdown(Repeated("aten::mm", arguments, 3e-3), {.device = "4090"}), 4);
}

TEST(Predict, AStepThatWaitsForItsHostGainsFromAFasterHostOnly) {
  Profile measured = Adds();
  for (Op& op : measured.graph.ops) op.host_seconds = 5e-3;
  EXPECT_NEAR(Slowdown(measured, {.device = "H200"}), 1, 0.01);
  EXPECT_NEAR(Slowdown(measured, {.device = "H200", .host_speed = 2}), 0.5, 0.01);
  EXPECT_THAT(Notes(measured, {.device = "H200"}), HasSubstr("slower host"));
}

TEST(Predict, FromACpuEachOpIsAlsoLaunched) {
  Profile measured = Adds();
  measured.device.type = "cpu";
  EXPECT_DOUBLE_EQ(For(measured, {.device = "H200"}).value().graph.ops[0].host_seconds, 18e-6);
}

TEST(Predict, TakesTheCardsMemoryAndLink) {
  const DeviceInfo device = For(Adds(), {.device = "A100 40GB"}).value().device;
  EXPECT_EQ(device.name, "NVIDIA A100-SXM4-40GB");
  EXPECT_EQ(device.capacity_bytes, 39 * kGiB + kGiB / 2);
  EXPECT_EQ(device.link.in_bytes_per_second, 25e9);
}

TEST(Predict, SaysWhatTheModelHasNotSeen) {
  EXPECT_EQ(Notes(Products(), {.device = "H200"}), "");
  EXPECT_THAT(Notes(Products(), {.device = "H100"}), HasSubstr("no samples from NVIDIA H100"));
  EXPECT_THAT(Notes(Products(), {.device = "T4"}), HasSubstr("no rate for"));
  EXPECT_THAT(Notes(Products(), {.device = "T4"}), HasSubstr("on other devices only"));
  EXPECT_THAT(Notes(Repeated("mine::op", "f32[4096,4096]", 1e-3), {.device = "H200"}),
              HasSubstr("100% of the device's time is in ops of kinds that the model has no"));
  EXPECT_THAT(Notes(Repeated("aten::mm", "bf16[65536,65536]", 1), {.device = "H200"}),
              HasSubstr("twice as large"));
  EXPECT_THAT(Notes(LoadProfile(TEST_DATA "/profile_v1.json").value(), {.device = "H200"}),
              HasSubstr("other ops than on a CPU"));
}

TEST(Predict, RefusesWhatItCannotDo) {
  const auto refusal = [](const Profile& measured, const Target& target) {
    return std::string(For(measured, target).status().message());
  };
  const Profile small = LoadProfile(TEST_DATA "/profile_v1.json").value();
  EXPECT_THAT(refusal(Adds(), {.device = "H900"}), HasSubstr("Unknown device"));
  EXPECT_THAT(refusal(For(Adds(), {.device = "T4"}).value(), {.device = "L4"}),
              HasSubstr("itself"));
  EXPECT_THAT(refusal(Adds(), {.device = "", .batch = 4}), HasSubstr("no input"));
  EXPECT_THAT(refusal(small, {.device = "", .batch = 4, .from_batch = 7}), HasSubstr("size of 7"));
  EXPECT_THAT(refusal(small, {.device = "", .batch = 4, .from_batch = 1}), HasSubstr("2 or more"));
  EXPECT_THAT(refusal(small, {.device = "", .batch = INT64_MAX}), HasSubstr("would take over"));
}

}  // namespace
}  // namespace lowtide::core::cost
