#include "report/torch_trace.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace lowtide::core {
namespace {

using ::testing::HasSubstr;

std::string Event(const char* category, const char* name, int thread, int start, int duration,
                  int link = -1, int sequence = -1) {
  return absl::StrFormat(
      R"({"ph":"X","cat":"%s","name":"%s","tid":%d,"ts":%d,"dur":%d,"args":{"External id":%d,"Sequence number":%d}})",
      category, name, thread, start, duration, link, sequence);
}

std::string Trace(const std::vector<std::string>& events) {
  return absl::StrCat(R"({"deviceProperties":[{"name":"Test GPU"}],"traceEvents":[)",
                      absl::StrJoin(events, ","), "]}");
}

// "phase module name microseconds", with phases by number.
std::vector<std::string> Summary(const Profile& profile) {
  std::vector<std::string> lines;
  lines.reserve(profile.graph.ops.size());
  for (const Op& op : profile.graph.ops) {
    lines.push_back(absl::StrFormat("%d %s %s %g", static_cast<int>(op.phase), op.module, op.name,
                                    op.device_seconds * 1e6));
  }
  return lines;
}

TEST(TorchTrace, KernelsCountForTheOpThatLaunchedThem) {
  const auto profile = ParseTorchTrace(Trace({
      Event("python_function", "nn.Module: Linear_0", 1, 0, 60),
      Event("cpu_op", "aten::linear", 1, 1, 50, 1, 7),
      Event("cpu_op", "aten::t", 1, 2, 3, 2, 7),
      Event("cpu_op", "aten::addmm", 1, 10, 30, 3, 8),
      Event("cpu_op", "aten::copy_", 1, 11, 5, 4),
      Event("cpu_op", "FusedLoss", 1, 70, 5, 5),
      Event("cpu_op", "autograd::engine::evaluate_function: AddmmBackward0", 2, 100, 50, 6, 8),
      Event("cpu_op", "AddmmBackward0", 2, 101, 40, 7, 8),
      Event("cpu_op", "aten::mm", 2, 102, 10, 8),
      Event("user_annotation", "Optimizer.step#SGD.step", 1, 200, 50, 9),
      Event("cpu_op", "aten::add_", 1, 210, 5, 10),
      Event("gpu_memcpy", "Memcpy DtoD", 7, 20, 2, 4),
      Event("kernel", "gemm", 7, 30, 100, 3),
      Event("kernel", "triton", 7, 130, 9, 5),
      Event("kernel", "gemm", 7, 140, 200, 8),
      Event("kernel", "add", 7, 340, 4, 10),
  }));
  ASSERT_TRUE(profile.ok()) << profile.status();
  EXPECT_EQ(profile->device.name, "Test GPU");
  EXPECT_THAT(Summary(*profile),
              testing::ElementsAre("0 Linear_0 aten::addmm 102", "0  FusedLoss 9",
                                   "2 Linear_0 aten::mm 200", "3  aten::add_ 4"));
}

TEST(TorchTrace, TakesTheLastFullStep) {
  const auto profile = ParseTorchTrace(Trace({
      Event("user_annotation", "ProfilerStep#1", 1, 0, 100),
      Event("cpu_op", "aten::mm", 1, 10, 80),
      Event("user_annotation", "ProfilerStep#2", 1, 100, 100),
      Event("cpu_op", "aten::mm", 1, 110, 30),
      Event("user_annotation", "ProfilerStep#3", 1, 200, 1),
  }));
  ASSERT_TRUE(profile.ok()) << profile.status();
  EXPECT_EQ(profile->device.type, "cpu");
  EXPECT_THAT(Summary(*profile), testing::ElementsAre("0  aten::mm 30"));
}

TEST(TorchTrace, SaysWhatIsWrongWithAFile) {
  const auto fault = [](const std::string& json) {
    return std::string(ParseTorchTrace(json).status().message());
  };
  const std::string trace = Trace({Event("cpu_op", "aten::mm", 1, 10, 80)});
  EXPECT_THAT(fault(trace.substr(0, trace.size() - 9)), HasSubstr("cut short"));
  EXPECT_THAT(fault(Trace({})), HasSubstr("no PyTorch ops"));
  EXPECT_THAT(fault(Trace({R"({"ph":"X","cat":"cpu_op","name":"aten::mm"})"})),
              HasSubstr("missing"));
  EXPECT_THAT(fault(Trace({Event("cpu_op", "aten::mm", 1, -1, 1)})), HasSubstr("out of range"));
  EXPECT_THAT(fault(Trace({std::string(100'000, '[')})), HasSubstr("deeper"));
}

}  // namespace
}  // namespace lowtide::core
