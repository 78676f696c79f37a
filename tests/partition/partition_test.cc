#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/units.h"
#include "gmock/gmock.h"
#include "graph/check.h"
#include "gtest/gtest.h"
#include "planner/partition/candidates.h"
#include "planner/partition/choice.h"
#include "planner/partition/rewrite.h"

namespace lowtide::core {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;

constexpr double kSpeed = 1e12;

struct Builder {
  ValueId Given(Kind kind, int64_t bytes) {
    Value& value = joint.graph.values.emplace_back();
    value.kind = kind;
    value.bytes = bytes;
    return ValueId(std::ssize(joint.graph.values) - 1);
  }

  // Without bytes, it has no output.
  ValueId Add(Fusion fusion, std::vector<ValueId> inputs, int64_t bytes, double seconds = 0) {
    const bool forward = phase == Phase::kForward;
    Op op;
    op.phase = phase;
    op.inputs = std::move(inputs);
    op.device_seconds = seconds;
    ValueId output;
    if (bytes > 0) {
      output = op.outputs.emplace_back(Given(forward ? Kind::kActivation : Kind::kGradient, bytes));
      joint.graph[output].producer = joint.graph.end();
      joint.graph[output].recomputable = forward;
    }
    joint.graph.ops.push_back(std::move(op));
    joint.fusion.push_back(fusion);
    return output;
  }

  Joint joint{.graph = {}, .fusion = {}, .bytes_per_second = kSpeed};
  Phase phase = Phase::kForward;
};

// Blocks of a matmul, an activation function and a matmul. PyTorch saves what each matmul reads
// and the activation's input. In the first block, the values are 0: x, 1: up, 2: active.
Joint Blocks(int count) {
  Builder b;
  std::vector<std::array<ValueId, 3>> blocks;
  ValueId x = b.Given(Kind::kInput, kMiB);
  for (int block = 0; block < count; ++block) {
    const ValueId up = b.Add(Fusion::kNone, {x}, 4 * kMiB, 100e-6);
    const ValueId active = b.Add(Fusion::kPointwise, {up}, 4 * kMiB);
    blocks.push_back({x, up, active});
    for (const ValueId value : blocks.back()) b.joint.graph[value].saved = true;
    x = b.Add(Fusion::kNone, {active}, kMiB, 100e-6);
  }
  b.Add(Fusion::kNone, {x}, 0);
  b.phase = Phase::kBackward;
  ValueId gradient = b.Given(Kind::kGradient, kMiB);
  for (; !blocks.empty(); blocks.pop_back()) {
    const auto [input, up, active] = blocks.back();
    gradient = b.Add(Fusion::kNone, {gradient, active}, 4 * kMiB);
    gradient = b.Add(Fusion::kPointwise, {gradient, up}, 4 * kMiB);
    gradient = b.Add(Fusion::kNone, {gradient, input}, kMiB);
  }
  b.Add(Fusion::kNone, {gradient}, 0);
  return b.joint;
}

std::vector<std::vector<ValueId>> SavedSets(const Joint& joint) {
  std::vector<std::vector<ValueId>> sets;
  for (const Partition& partition : Partitions(joint)) sets.push_back(partition.saved);
  return sets;
}

TEST(Partitions, GiveUpWhatFusesBeforeAMatmul) {
  const ValueId x(0);
  const ValueId up(1);
  EXPECT_THAT(SavedSets(Blocks(1)),
              testing::UnorderedElementsAre(ElementsAre(x, up, ValueId(2)), ElementsAre(x, up),
                                            ElementsAre(x)));
}

TEST(Partitions, NeitherRerunNorSaveWhatTheyMustNot) {
  Joint joint = Blocks(1);
  joint.graph[ValueId(1)].recomputable = false;
  for (const auto& saved : SavedSets(joint)) EXPECT_THAT(saved, Contains(ValueId(1)));

  joint = Blocks(1);
  joint.graph[ValueId(1)].saved = joint.graph[ValueId(1)].stable = false;
  for (const auto& saved : SavedSets(joint)) EXPECT_THAT(saved, Not(Contains(ValueId(1))));
}

TEST(Partitions, NeverSaveAConstant) {
  Builder b;
  ValueId x = b.Given(Kind::kInput, kMiB);
  const ValueId constant = b.Add(Fusion::kPointwise, {}, 4);
  std::vector<ValueId> read = {constant};
  for (int op = 0; op < 8; ++op) read.push_back(x = b.Add(Fusion::kNone, {x, constant}, kMiB));
  b.Add(Fusion::kNone, {x}, 0);
  b.phase = Phase::kBackward;
  b.Add(Fusion::kNone, read, 0);
  EXPECT_GT(SavedSets(b.joint).size(), 2);
  for (const auto& saved : SavedSets(b.joint)) EXPECT_THAT(saved, Not(Contains(constant)));
}

// Value 3 is the sum of an input, 0, and of two results that cannot be rerun. Two kernels read it,
// and so does backward, which also reads `known` of its terms. Returns the fastest of the smallest.
std::vector<ValueId> SavedForASum(const std::string& dtype, int known) {
  Builder b;
  const ValueId x = b.Given(Kind::kInput, kMiB);
  std::vector terms = {x, b.Add(Fusion::kNone, {x}, kMiB), b.Add(Fusion::kNone, {x}, kMiB)};
  const ValueId sum = b.Add(Fusion::kPointwise, terms, kMiB);
  const ValueId branch = b.Add(Fusion::kNone, {b.Add(Fusion::kReduction, {sum}, kMiB)}, kMiB);
  b.Add(Fusion::kNone, {b.Add(Fusion::kPointwise, {sum, branch}, kMiB)}, 0);
  for (Value& value : b.joint.graph.values) value.dtype = ParseDtype(dtype);
  for (const ValueId term : terms) {
    b.joint.graph[term].saved = true;
    b.joint.graph[term].recomputable = false;
  }
  b.phase = Phase::kBackward;
  terms.resize(known);
  terms.push_back(sum);
  b.Add(Fusion::kNone, {b.Add(Fusion::kPointwise, terms, kMiB)}, 0);
  const auto cost = [](const Partition& each) { return std::pair(each.saved_bytes, each.seconds); };
  return std::ranges::min(Partitions(b.joint), {}, cost).saved;
}

TEST(Partitions, RoundASumOnlyToSaveMemory) {
  const ValueId sum(3);
  EXPECT_THAT(SavedForASum("float32", 2), Contains(sum));
  for (const char* dtype : {"bfloat16", "float16"}) {
    EXPECT_THAT(SavedForASum(dtype, 2), Not(Contains(sum)));
    EXPECT_THAT(SavedForASum(dtype, 1), Contains(sum));
  }
}

TEST(Partitions, IncludeTheFastestOfAllSubsets) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 50; ++trial) {
    constexpr int kValues = 9;
    Builder b;
    b.Given(Kind::kInput, kMiB);
    const auto pick = [&](int below) { return static_cast<int>(random() % below); };
    for (int made = 1; made < kValues; ++made) {
      const std::set<ValueId> inputs = {ValueId(made - 1), ValueId(pick(made))};
      b.Add(static_cast<Fusion>(pick(4)), {inputs.begin(), inputs.end()}, (1 + pick(8)) * kMiB,
            (1 + pick(20)) * 1e-6);
    }
    b.Add(Fusion::kNone, {ValueId(kValues - 1)}, 0);
    b.phase = Phase::kBackward;
    for (int read = 0; read < 4; ++read) b.Add(Fusion::kNone, {ValueId(pick(kValues))}, 0);

    const JointCosts costs(b.joint);
    double fastest = 1;
    for (unsigned subset = 0; subset < 1U << kValues; ++subset) {
      std::vector<ValueId> saved;
      for (unsigned value = 0; value < kValues; ++value) {
        if ((subset >> value & 1U) != 0) saved.emplace_back(value);
      }
      fastest = std::min(fastest, costs.Weigh(saved).seconds);
    }
    // Even the lowest price gives up a little time for memory.
    EXPECT_LE(std::ranges::min(Partitions(b.joint), {}, &Partition::seconds).seconds,
              1.07 * fastest);
  }
}

TEST(Partitions, TheLeanestOfAModelRecomputesAFewBlocksAtATime) {
  const Joint joint = Blocks(32);
  EXPECT_GE(JointCosts(joint).PyTorchPartition().peak_bytes(), 32 * 9 * kMiB);
  // One input for each block, and one block's values with their gradients.
  EXPECT_LE(LeanestPartition(joint).peak_bytes(), (32 + 18) * kMiB);
}

// Calls of one compiled block, with PyTorch's partition, on a device that cannot swap.
Profile StepOfCalls(int calls, const std::vector<int64_t>& saved_bytes = {4 * kMiB, 4 * kMiB}) {
  const int64_t call_bytes = std::reduce(saved_bytes.begin(), saved_bytes.end());
  Profile profile;
  profile.device.type = "cuda";
  Graph& graph = profile.graph;
  graph.ops.resize(2 * static_cast<size_t>(calls));
  for (int call = 0; call < calls; ++call) {
    const OpId forward(call);
    const OpId backward(2 * calls - 1 - call);
    for (const int64_t bytes : saved_bytes) {
      graph[forward].outputs.emplace_back(std::ssize(graph.values));
      Value& value = graph.values.emplace_back();
      value.bytes = bytes;
      value.producer = forward;
      value.released = OpId(call + 1);
      value.freed = OpId(backward.index + 1);
      value.unpacked = {{backward, value.freed}};
      value.saved = true;
    }
    graph[forward].name = kRegionForward;
    graph[forward].device_seconds = 200e-6;
    graph[backward].name = kRegionBackward;
    graph[backward].device_seconds = 400e-6;
    graph[backward].phase = Phase::kBackward;
    graph[backward].forward_op = forward;
    graph[backward].inputs = graph[forward].outputs;
    graph[forward].start_bytes = graph[backward].end_bytes = call_bytes * call;
    graph[forward].end_bytes = graph[backward].start_bytes = call_bytes * (call + 1);
    graph[forward].peak_bytes = graph[forward].end_bytes + kMiB;
    graph[backward].peak_bytes = graph[backward].start_bytes + 4 * kMiB;
  }
  return profile;
}

TEST(Regions, EarlyCallsSaveLessAndOnlyAsManyAsMust) {
  const Profile profile = StepOfCalls(16);
  ASSERT_TRUE(CheckProfile(profile).ok());
  const std::vector<RegionUse> uses(16, {std::make_shared<Joint>(Blocks(1)), std::nullopt});
  const auto choose = [&](int64_t spare_bytes) {
    return ChoosePartitions(profile, uses, {.budget_bytes = PeakBytes(profile) - spare_bytes});
  };
  EXPECT_EQ(choose(0), std::vector<Saved>(16));

  const Saved fused = std::vector{ValueId(0), ValueId(1)};
  std::vector<Saved> expected(16);
  std::fill_n(expected.begin(), 5, fused);
  EXPECT_EQ(choose(20 * kMiB), expected);

  const std::vector<Saved> tight = choose(80 * kMiB);
  EXPECT_EQ(tight.front(), std::vector{ValueId(0)});
  EXPECT_EQ(tight.back(), fused);
  EXPECT_EQ(std::set(tight.begin(), tight.end()).size(), 2);
}

TEST(Regions, AChoiceKeepsLessRoomInReserveIfTheHostCanTakeASpill) {
  const auto joint = std::make_shared<Joint>(Blocks(16));
  const Partition own = JointCosts(*joint).PyTorchPartition();
  const Profile profile = StepOfCalls(1, {own.saved_bytes});
  const auto saved_bytes = [&](int64_t host_limit_bytes) {
    const PlanOptions options{.budget_bytes = PeakBytes(profile) * 3 / 4,
                              .host_limit_bytes = host_limit_bytes};
    const Saved saved = ChoosePartitions(profile, {{{joint, std::nullopt}}}, options).front();
    return saved ? JointCosts(*joint).Weigh(*saved).saved_bytes : own.saved_bytes;
  };
  EXPECT_GT(saved_bytes(kGiB), saved_bytes(0));
  EXPECT_LT(saved_bytes(kGiB), own.saved_bytes);
}

TEST(Regions, ASlowHostDoesNotHideWhatRecomputingCosts) {
  Profile profile = StepOfCalls(16);
  for (Op& op : profile.graph.ops) op.host_seconds = 5e-3;
  for (Value& value : profile.graph.values) value.recomputable = true;
  const std::vector<RegionUse> uses(16, {std::make_shared<Joint>(Blocks(1)), std::nullopt});
  const std::vector<Saved> chosen =
      ChoosePartitions(profile, uses, {.budget_bytes = PeakBytes(profile) - 20 * kMiB});
  EXPECT_EQ(chosen.front(), (std::vector{ValueId(0), ValueId(1)}));
}

Plan PlanWith(const Profile& profile, const Joint& joint, const std::vector<Saved>& chosen,
              int64_t budget_bytes) {
  const JointCosts costs(joint);
  const Partition own = costs.PyTorchPartition();
  std::deque<Partition> partitions;
  std::vector<Repartition> changes;
  for (OpId call(0); call.index < std::ssize(chosen); ++call.index) {
    const Saved& saved = chosen[call.index];
    changes.push_back({&joint, call, OpId(profile.graph.end().index - 1 - call.index), &own,
                       &partitions.emplace_back(saved ? costs.Weigh(*saved) : own)});
  }
  return *MakePlan(Repartitioned(profile, changes, /*caution=*/0), {.budget_bytes = budget_bytes});
}

// Each of the small values gives every call one more move, which frees next to nothing.
TEST(Regions, ManySmallMovesDoNotHideALargeOne) {
  constexpr int kCalls = 8;
  Builder b;
  std::vector<ValueId> read = {b.Given(Kind::kInput, kMiB)};
  std::vector<int64_t> saved_bytes(12, 256 * kKiB);
  saved_bytes.push_back(8 * kMiB);
  double seconds_per_mib = 1e-6;
  for (const int64_t bytes : saved_bytes) {
    seconds_per_mib *= 1.25;
    read.push_back(b.Add(Fusion::kNone, {read[0]}, bytes,
                         seconds_per_mib * static_cast<double>(bytes) / kMiB));
  }
  for (const ValueId value : read) b.joint.graph[value].saved = true;
  b.Add(Fusion::kNone, read, 0);
  b.phase = Phase::kBackward;
  for (const ValueId value : read) b.Add(Fusion::kNone, {value}, 0);

  Profile profile = StepOfCalls(kCalls, saved_bytes);
  for (Value& value : profile.graph.values) value.recomputable = true;
  const std::vector<RegionUse> uses(kCalls, {std::make_shared<Joint>(b.joint), std::nullopt});
  for (const int64_t spare_bytes : {24 * kMiB, 28 * kMiB, 40 * kMiB, 60 * kMiB}) {
    const int64_t budget_bytes = PeakBytes(profile) - spare_bytes;
    const std::vector<Saved> chosen =
        ChoosePartitions(profile, uses, {.budget_bytes = budget_bytes});
    EXPECT_THAT(PlanWith(profile, b.joint, chosen, budget_bytes).actions, IsEmpty()) << spare_bytes;
  }
}

TEST(Regions, AChoiceLeavesTheLinkSomeTimeToSpare) {
  constexpr int kCalls = 64;
  constexpr double kLinkSpeed = 12e9;
  Profile profile = StepOfCalls(kCalls);
  profile.device.host_limit_bytes = kGiB;
  profile.device.link = {kLinkSpeed, kLinkSpeed};
  const std::vector<RegionUse> uses(kCalls, {std::make_shared<Joint>(Blocks(1)), std::nullopt});
  const int64_t budget_bytes = PeakBytes(profile) - 448 * kMiB;
  const std::vector<Saved> chosen = ChoosePartitions(profile, uses, {.budget_bytes = budget_bytes});
  const auto swap_seconds = [&](double speed) {
    profile.device.link = {speed, speed};
    const Plan plan = PlanWith(profile, *uses[0].joint, chosen, budget_bytes);
    return plan.step_seconds - plan.unplanned_step_seconds;
  };
  EXPECT_LT(swap_seconds(0.92 * kLinkSpeed), 1.2 * swap_seconds(kLinkSpeed));
}

TEST(Regions, ARewrittenProfileIsSoundAndCanBeRewrittenBack) {
  const Profile profile = StepOfCalls(4);
  const auto joint = std::make_shared<Joint>(Blocks(1));
  const Partition own = JointCosts(*joint).PyTorchPartition();
  const Partition lean = JointCosts(*joint).Weigh({});
  const Repartition change{joint.get(), OpId(0), OpId(7), &own, &lean};
  const Profile rewritten = Repartitioned(profile, {&change, 1}, /*caution=*/0);
  EXPECT_TRUE(CheckProfile(rewritten).ok());
  EXPECT_EQ(PeakBytes(rewritten), PeakBytes(profile) - 8 * kMiB);
  EXPECT_GT(StepSeconds(rewritten), StepSeconds(profile) + 100e-6);

  std::vector<RegionUse> uses(4, {joint, std::nullopt});
  uses[0].saved = lean.saved;
  EXPECT_EQ(UnpartitionedPeakBytes(rewritten, uses), PeakBytes(profile));
}

}  // namespace
}  // namespace lowtide::core
