#include "graph/format.h"

#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "base/json.h"
#include "base/units.h"
#include "gmock/gmock.h"
#include "graph/lifetime.h"
#include "graph/names.h"
#include "tests/base/scratch.h"

namespace lowtide::core {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Every later release must open these two.
constexpr const char* kProfile = TEST_DATA "/profile_v1.json";
constexpr const char* kPlan = TEST_DATA "/plan_v1.json";

std::string Text(const std::string& path) { return ReadFile(path, kMiB).value(); }

class Format : public ScratchTest {
 protected:
  static std::string Written(const std::string& text) {
    EXPECT_TRUE(WriteFile(Path("in.json"), text).ok());
    return Path("in.json");
  }

  static std::string Resaved(const std::string& text) {
    EXPECT_TRUE(SaveProfile(LoadProfile(Written(text)).value(), Path("out.json")).ok());
    return Text(Path("out.json"));
  }

  // Later releases may add fields. A dtype is saved by its short name.
  static void ExpectWhole(const std::string& saved, const std::string& original) {
    const Json before = Json::parse(absl::StrReplaceAll(original, {{"float32", "f32"}}));
    for (const Json& change : Json::diff(before, Json::parse(saved))) {
      EXPECT_EQ(change["op"], "add") << change;
    }
  }

  static std::string Refusal(const std::string& text) {
    const absl::Status status = LoadProfile(Written(text)).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    return std::string(status.message());
  }

  static std::string Edited(const char* path, const std::string& from, const std::string& to) {
    std::string text = Text(path);
    return text.replace(text.find(from), from.size(), to);
  }
};

TEST_F(Format, OpensAVersionOneProfile) {
  const Profile profile = LoadProfile(kProfile).value();
  EXPECT_EQ(profile.model.fingerprint, 0xfedcba9876543211);
  EXPECT_EQ(PeakBytes(profile), 12 * kMiB);
  EXPECT_DOUBLE_EQ(StepSeconds(profile), 0.012);
  EXPECT_EQ(profile.graph.ops[4].forward_op, OpId(3));
  EXPECT_THAT(profile.graph.values[2].unpacked, ElementsAre(Span{OpId(6), OpId(7)}));
}

TEST_F(Format, OpensAVersionOnePlanAndSavesItUnchanged) {
  const Plan plan = LoadPlan(kPlan).value();
  EXPECT_EQ(plan.budget_bytes, 11 * kMiB);
  EXPECT_EQ(plan.actions.at(0), (Action{OpId(2), Verb::kDrop, ValueId(2)}));
  ASSERT_TRUE(SavePlan(plan, Path("plan.json")).ok());
  EXPECT_EQ(Json::parse(Text(Path("plan.json"))), Json::parse(Text(kPlan)));
}

TEST_F(Format, KeepsAllOfAVersionOneProfile) {
  const std::string saved = Resaved(Text(kProfile));
  ExpectWhole(saved, Text(kProfile));
  EXPECT_EQ(Resaved(saved), saved);
}

TEST_F(Format, KeepsEveryTensorOfAnOpAndADtypeThatItDoesNotKnow) {
  Profile profile = LoadProfile(kProfile).value();
  std::vector<TensorType>& arguments = profile.graph.ops[0].arguments;
  arguments.assign(20, {ParseDtype("torch.BFloat16"), {8, 512}});
  arguments[0].dtype = ParseDtype("float3");
  EXPECT_EQ(arguments[0].dtype.bytes, 0);
  EXPECT_EQ(arguments[19].bytes(), 8 * 512 * 2);
  ASSERT_TRUE(SaveProfile(profile, Path("p.json")).ok());
  EXPECT_EQ(LoadProfile(Path("p.json"))->graph.ops[0].arguments, arguments);
  EXPECT_THAT(Refusal(absl::StrReplaceAll(Text(Path("p.json")), {{"[8,512]}", "[-8]}"}})),
              HasSubstr("ops[0].tensors has a negative size"));
}

TEST_F(Format, KeepsTheMarkOfAPrediction) {
  EXPECT_FALSE(LoadProfile(kProfile).value().prediction);
  const std::string marked =
      Edited(kProfile, R"("steps")",
             R"("prediction": {"measured_on": "T4", "batch_ratio": 2.5, "caveats": ["Far."]},)"
             "\n  \"steps\"");
  ExpectWhole(Resaved(marked), marked);
}

TEST_F(Format, DerivesLifetimes) {
  const Lifetime lifetime = Lifetimes(LoadProfile(kProfile).value())[2];
  EXPECT_EQ(lifetime.first_forward_use, OpId(0));
  EXPECT_EQ(lifetime.last_forward_use, OpId(1));
  EXPECT_EQ(lifetime.first_backward_use, OpId(6));
  EXPECT_EQ(lifetime.last_backward_use, OpId(6));
  EXPECT_NEAR(lifetime.idle_seconds, 0.006 + 5e-5, 1e-9);
  EXPECT_NEAR(lifetime.swap_seconds, 2 * (1e-5 + 2.0 * kMiB / 2e9), 1e-9);
}

TEST_F(Format, ReadsWhatWindowsToolsWrite) {
  const std::string text = Edited(kProfile, "synthetic", "é😀");
  EXPECT_EQ(Resaved("\xEF\xBB\xBF" + absl::StrReplaceAll(text, {{"\n", "\r\n"}})), Resaved(text));
  const std::string ascii = Text(kProfile);
  std::u16string wide = u"\uFEFF" + std::u16string(ascii.begin(), ascii.end());
  wide.replace(wide.find(u"synthetic"), 9, u"é😀");
  for (const bool big_endian : {false, true}) {
    std::string bytes;
    for (const char16_t unit : wide) {
      bytes += static_cast<char>(big_endian ? unit / 256 : unit % 256);
      bytes += static_cast<char>(big_endian ? unit % 256 : unit / 256);
    }
    EXPECT_EQ(Resaved(bytes), Resaved(text));
    EXPECT_EQ(Resaved(bytes.substr(2)), Resaved(text));
  }
}

TEST_F(Format, IgnoresUnknownFieldsAndTheSpellingOfNumbers) {
  EXPECT_EQ(
      Resaved(Edited(kProfile, R"("bytes": 1048576)", R"("note": [{}], "bytes": 1.048576e6)")),
      Resaved(Text(kProfile)));
}

TEST_F(Format, SavesNamesThatAreNotUtf8) {
  Profile profile = LoadProfile(kProfile).value();
  profile.graph.ops[0].module = "a\xFF\"\n[[";
  ASSERT_TRUE(SaveProfile(profile, Path("p.json")).ok());
  EXPECT_EQ(LoadProfile(Path("p.json"))->graph.ops[0].module, "a\uFFFD\"\n[[");
}

TEST_F(Format, TellsWrongFilesApart) {
  EXPECT_THAT(Refusal(Text(kPlan)), HasSubstr("is a plan, not a profile"));
  EXPECT_THAT(LoadPlan(kProfile).status().message(), HasSubstr("is a profile, not a plan"));
  EXPECT_THAT(Refusal(" \n"), HasSubstr("is empty"));
  EXPECT_THAT(Refusal("PK\x03\x04"), HasSubstr("is not a Lowtide profile"));
  EXPECT_THAT(Refusal(R"({"traceEvents": []})"), HasSubstr("is not a Lowtide profile"));
  EXPECT_THAT(Refusal(Text(kProfile).substr(0, 900)), HasSubstr("cut short"));
  EXPECT_THAT(Refusal(Edited(kProfile, "version\": 1", "version\": 2")),
              HasSubstr("newer Lowtide"));
  EXPECT_THAT(Refusal(Edited(kProfile, "version\": 1", "version\" 1")), HasSubstr("line 3"));
  EXPECT_THAT(Refusal("{\"a\":" + std::string(100000, '[')), HasSubstr("nested deeper"));
}

TEST_F(Format, NamesTheDamagedField) {
  const std::vector<std::array<std::string, 3>> edits = {
      {R"("inputs": [0, 1])", R"("inputs": [0, 99])", "ops[0].inputs names no value"},
      {R"("inputs": [0, 1])", R"("inputs": [0, 2])",
       "ops[0].inputs names a value that is made later"},
      {R"("inputs": [0, 1])", R"("inputs": [0, 0])", "ops[0].inputs has a repeat"},
      {R"("inputs": [0, 1])", R"("inputs": [0, 4294967297])", "ops[0].inputs[1] is not an index"},
      {R"("outputs": [2])", R"("outputs": [])", "values[2] is not an output"},
      {R"("phase": "forward")", R"("phase": "up")", "ops[0].phase: \"up\" is not one of"},
      {R"("device_seconds": 0.001)", R"("device_seconds": -1)", "ops[0] has a time"},
      {R"("device_seconds": 0.001)", R"("device_seconds": 1e999)", "out of range"},
      {R"("bytes": 1048576)", R"("bytes": "1")", "values[0].bytes: type must be number"},
      {R"("bytes": 1048576)", R"("bytes": 1.5)", "values[0].bytes is not a whole"},
      {R"("bytes": 1048576)", R"("size": 1)", "values[0].bytes: key 'bytes' not found"},
      {R"("freed": 8)", R"("freed": 9)", "after the step's end"},
      {R"("overwrites": null)", R"("overwrites": 0)", "values[0].overwrites"},
      {R"("begin": 6)", R"("begin": 8)", "values[2].unpacked is out of order"}};
  for (const auto& [from, to, fault] : edits) {
    EXPECT_THAT(Refusal(Edited(kProfile, from, to)), HasSubstr(fault));
  }
  EXPECT_THAT(LoadPlan(Written(Edited(kPlan, R"("value": 2)", R"("value": 7)"))).status().message(),
              HasSubstr("actions[0].value names no value"));
  EXPECT_THAT(LoadPlan(Written(Edited(kPlan, R"("op": 2)", R"("op": 8)"))).status().message(),
              HasSubstr("actions[1] is out of order"));
}

TEST(Names, ParseBackAndListTheChoices) {
  EXPECT_EQ(ParseName<Kind>(Name(Kind::kOptimizerState)).value(), Kind::kOptimizerState);
  EXPECT_EQ(ParseName<Strategy>(" MSPS ").value(), Strategy::kMsps);
  EXPECT_THAT(ParseName<Strategy>("fast").status().message(),
              HasSubstr("best, msps, recompute, swap"));
}

}  // namespace
}  // namespace lowtide::core
