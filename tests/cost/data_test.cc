// Workloads, cards and the files that hold them.

#include <zlib.h>

#include <string>
#include <vector>

#include "base/files.h"
#include "base/text.h"
#include "base/units.h"
#include "gmock/gmock.h"
#include "graph/op_times.h"
#include "predict/cost/collect.h"
#include "predict/cost/recognize.h"
#include "tests/base/scratch.h"

namespace lowtide::core::cost {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr const char* kHeader = "device,op,dtype,shape,milliseconds\n";

std::string Refusal(const absl::Status& status) {
  EXPECT_TRUE(absl::IsInvalidArgument(status) || absl::IsNotFound(status)) << status;
  return std::string(status.message());
}

TEST(Workload, CountsProductsAndBytes) {
  const Workload linear = WorkloadOf({"linear", "bfloat16", {8, 16, 32}}).value();
  EXPECT_EQ(linear.flops, 2 * 8 * 16 * 32);
  EXPECT_EQ(linear.bytes, 2 * (8 * 16 + 16 * 32 + 8 * 32));
  // 9 x 9 images give 5 x 5 results.
  const Workload conv = WorkloadOf({"conv2d", "float32", {2, 3, 4, 9, 3, 2, 1}}).value();
  EXPECT_EQ(conv.flops, 2 * (2 * 4 * 5 * 5) * (3 * 3 * 3));
  EXPECT_EQ(conv.bytes, 4 * (2 * 3 * 81 + 4 * 3 * 9 + 2 * 4 * 25));
  EXPECT_EQ(WorkloadOf({"add", "float32", {10, 7}}).value().bytes, 3 * 4 * 70);
}

TEST(Recognize, ReadsTheOpCache) {
  const auto cached = [](const char* op, const char* arguments) {
    return RecognizeCached({op, arguments, "", "", ""});
  };
  EXPECT_EQ(cached("aten::addmm",
                   "Half[32]/[1]@device Half[8,16]/[16,1]@device "
                   "Half[16,32]/[1,16]@device 1 1 "),
            (OpShape{"linear", "float16", {8, 16, 32}}));
  EXPECT_EQ(cached("aten::convolution",
                   "Float[2,3,8,8]/[192,64,8,1] "
                   "Float[4,3,3,3]/[27,9,3,1] none (2 2 ) (1 1 ) "),
            (OpShape{"conv2d", "float32", {2, 3, 4, 8, 3, 2, 1}}));
  EXPECT_EQ(cached("aten::mul_.Tensor", "BFloat16[2,3,4]/[12,4,1] BFloat16[4]/[1] "),
            (OpShape{"broadcast", "bfloat16", {6, 4}}));
  EXPECT_FALSE(cached("mine::mystery", "Float[4]/[1] "));
  EXPECT_FALSE(cached("aten::mm", "Float[0,4]/[4,1] Float[]/[] "));
}

TEST(Recognize, CountsWhatAnUnknownOpMoves) {
  Graph graph;
  graph.values.resize(2);
  graph.values[0].bytes = 4000;
  graph.values[1].bytes = 400;
  Op op;
  op.name = "mine::mystery";
  op.arguments = {{ParseDtype("f32"), {10, 10}}};  // A slice.
  op.inputs = {ValueId(0)};
  op.outputs = {ValueId(1)};
  EXPECT_EQ(Recognize(graph, op), (OpShape{"other", "float32", {10, 10}, 800}));
  op.name = "aten::empty_like";
  EXPECT_FALSE(Recognize(graph, op));
}

class Files : public ScratchTest {
 protected:
  static std::string Written(const std::string& text) {
    EXPECT_TRUE(WriteFile(Path("in"), text).ok());
    return Path("in");
  }
  static absl::StatusOr<std::vector<Measurement>> Read(const std::string& path) {
    return Collect({path}, Cards::Load().value());
  }
  static std::string Fault(const std::string& text) {
    return Refusal(Read(Written(text)).status());
  }
};

TEST_F(Files, CardsGoByAnyUsualSpelling) {
  const Cards cards = Cards::Load().value();
  for (const char* name : {"NVIDIA H100 80GB HBM3", "h100", " H100-SXM "}) {
    EXPECT_EQ(cards.Find(name).value().name, "NVIDIA H100 80GB HBM3");
  }
  EXPECT_EQ(cards.Find("rtx4090").value().multiprocessors, 128);
  EXPECT_THAT(Refusal(cards.Find("H900").status()),
              AllOf(HasSubstr("Unknown device 'H900'"), HasSubstr("H200"), HasSubstr("--cards")));
  EXPECT_FALSE(cards.Find("NVIDIA").ok());
}

TEST_F(Files, AUsersCardIsAddedOrReplacesOne) {
  const Cards cards = Cards::Load({TEST_DATA "/cards_v1.csv"}).value();
  const Card mine = cards.Find("example 1").value();
  EXPECT_EQ(mine.bytes_per_second, 500e9);
  EXPECT_EQ(mine.capacity_bytes, 15 * kGiB + kGiB / 2);
  EXPECT_EQ(mine.FlopsPerSecond(Precision::kFloat16), 80e12);
  EXPECT_EQ(mine.FlopsPerSecond(Precision::kBfloat16), 20e12);
  EXPECT_EQ(cards.Find("H100").value().bytes_per_second, 3000e9);
  EXPECT_THAT(Refusal(Cards::Load({Written("device,memory_gb\nX,1\n")}).status()),
              HasSubstr("missing the columns bandwidth_gb_s, float32_gflops"));
}

TEST_F(Files, ThreeDigitsAfterASignAreDecimalsOnlyInATime) {
  const std::string card =
      "device;memory_gb;bandwidth_gb_s;float32_gflops;multiprocessors;clock_mhz;l2_mb\nX;16;500;20."
      "000;80;1950;32";
  EXPECT_THAT(Refusal(Cards::Load({Written(card)}).status()), HasSubstr("two ways"));
  const std::string row = "device;op;dtype;shape;milliseconds\nT4;add;float32;8x8;1,250";
  EXPECT_EQ(Read(Written(row)).value().at(0).seconds, 1.25e-3);
}

TEST_F(Files, AVersionOneDataSetOpensAndIsSavedUnchanged) {
  const std::vector<Measurement> rows = Read(TEST_DATA "/data_set_v1.csv").value();
  EXPECT_EQ(rows.at(1).shape, (OpShape{"other", "bfloat16", {64, 32}, 12288}));
  EXPECT_EQ(rows.at(1).timing, Timing::kDevice);
  ASSERT_TRUE(SaveMeasurements(rows, Path("out")).ok());
  EXPECT_EQ(ReadText(Path("out")).value(), ReadText(TEST_DATA "/data_set_v1.csv").value());
}

TEST_F(Files, ASpreadsheetsDataSetReadsLikeAPlainOne) {
  for (const char* text : {
           "device,op,dtype,shape,milliseconds\nT4,add,float32,8x16,0.25",
           "\xEF\xBB\xBF"
           "Device;Op;Dtype;Shape;Milliseconds\r\nT4;add;float32;8x16;0,25\r\n;;;;\r\n",
           "Op times\n\nmilliseconds\tnote\tshape\tdtype\top\tdevice\n2.5e-1\t5\" x\t8 X "
           "16\tfp32\tAdd\t T4\n",
           "device,op,dtype,shape,milliseconds,\r\"T4\", \"add\",torch.float32,8x16,\"0.25\",\r",
       }) {
    const std::vector<Measurement> rows = Read(Written(text)).value();
    ASSERT_EQ(rows.size(), 1) << text;
    EXPECT_EQ(rows[0].device, "T4");
    EXPECT_EQ(rows[0].shape, (OpShape{"add", "float32", {8, 16}}));
    EXPECT_EQ(rows[0].seconds, 0.25e-3);
  }
}

TEST_F(Files, AGzippedDataSetOpensUnlessItIsCutShort) {
  gzFile file = gzopen(Path("in.gz").c_str(), "wb");
  gzprintf(file, "%sT4,add,float32,8x16,0.25\n", kHeader);
  gzclose(file);
  EXPECT_THAT(Read(Path("in.gz")).value().at(0).shape.sizes, ElementsAre(8, 16));
  EXPECT_THAT(Fault(ReadFile(Path("in.gz"), kMiB).value().substr(0, 60)), HasSubstr("damaged"));
}

TEST_F(Files, AFaultIsNamedWithItsLine) {
  EXPECT_THAT(Fault("device,op,shape\n"), HasSubstr("missing the columns dtype, milliseconds"));
  EXPECT_THAT(Fault(""), HasSubstr("is empty"));
  EXPECT_THAT(Fault(kHeader), HasSubstr("no timed ops"));
  EXPECT_THAT(Fault("device|op|dtype|shape|milliseconds\nT4|add|float32|8x8|1,250"),
              HasSubstr("two ways"));
  for (const auto& [row, words] : {std::pair{"T4,fft,float32,8x8,1", "'fft' is not one of the ops"},
                                   {"T4,add,float33,8x8,1", "'float33' is not a dtype"},
                                   {"T4,bmm,float32,8x8,1", "lists B, M, N, K"},
                                   {"T4,add,float32,8x0,1", "lists rows, columns"},
                                   {"T4,add,float32,big,1", "shape is 'big'"},
                                   {"T4,add,float32,8x8,nan", "milliseconds is 'nan'"},
                                   {"T4,add,float32,8x8", "milliseconds is ''"},
                                   {"T4,add,float32,8x8,1,25", "more cells"}}) {
    EXPECT_THAT(Fault(std::string(kHeader) + row), AllOf(HasSubstr("line 2: "), HasSubstr(words)));
  }
}

TEST_F(Files, ACacheGivesOneRowForEachShape) {
  OpKey key{"aten::mm", "Float[8,4]/[4,1] Float[4,2]/[2,1] ", "matmul=tf32 cudnn=1", "=GPU", "2"};
  std::string text = FormatOpTime(key, 1e-3) + FormatOpTime(key, 9e-3) + FormatOpTime(key, 2e-3);
  key.settings = "matmul=none threads=2";
  text += "\n{broken" + FormatOpTime(key, 5e-3);
  ASSERT_TRUE(SaveMeasurements(Read(Written(text)).value(), Path("out")).ok());
  EXPECT_THAT(ReadText(Path("out")).value(),
              AllOf(HasSubstr("\n\" =GPU\",bmm,tf32,1x8x4x2,2,device"),
                    HasSubstr("\n\"CPU: =GPU\",bmm,float32,1x8x4x2,5,device")));
  EXPECT_EQ(Read(Path("out")).value().at(0).device, "=GPU");
}

}  // namespace
}  // namespace lowtide::core::cost
