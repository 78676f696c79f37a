#include "base/numbers.h"

#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lowtide::core {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using List = std::vector<int64_t>;

TEST(Numbers, AShapeIsTheSameWithAnySeparator) {
  for (const char* text :
       {"32x3x224x224", "32,3,224,224", "32X3X224X224", "32 3 224 224", "32;3;224;224",
        "32 \u00d7 3 \u00d7 224 \u00d7 224", "32*3*224*224", "[32, 3, 224, 224]", "(32,3,224,224,)",
        "32 , 3 , 224 , 224", "32\t3\t224\t224\r\n", "32\uff0c3\uff0c224\uff0c224",
        "torch.Size([32, 3, 224, 224])"}) {
    EXPECT_THAT(ParseShape(text).value_or(List()), ElementsAre(32, 3, 224, 224)) << text;
  }
  EXPECT_THAT(ParseShape("8,512").value(), ElementsAre(8, 512));
  EXPECT_THAT(ParseShape("()").value(), IsEmpty());
}

TEST(Numbers, ThousandsInAListAreOneNumberWhereNothingElseFits) {
  for (const char* text : {"1,024x64", "1 024x64", "1\u202f024 x 64", "1_024,64", "1'024x64",
                           "1,024, 64", "1,024 64", "[1,024; 64]"}) {
    EXPECT_THAT(ParseShape(text).value_or(List()), ElementsAre(1024, 64)) << text;
  }
  EXPECT_THAT(ParseShape("1,000,000").value(), ElementsAre(1'000'000));
  EXPECT_THAT(ParseIntegers("512, 1,024,").value(), ElementsAre(512, 1024));
}

TEST(Numbers, AListWithTwoReadingsIsRefused) {
  for (const char* text : {"16,384x64", "16 384x64", "1,024,64", "1,024,512", "64 1 024",
                           "1.024x64", "8, 1,500", "4,096,4,096"}) {
    EXPECT_THAT(ParseShape(text).status().message(), HasSubstr("ambiguous")) << text;
  }
  for (const char* text :
       {"", "8x16,8x16", "8x16 8x16", "8x16;8x16", "32,", "32x", "2,,3", "2.5x3", "[2,3"}) {
    EXPECT_FALSE(ParseShape(text).ok()) << text;
  }
}

TEST(Numbers, WholeNumbersTakeAnyMarkForThousands) {
  for (const char* text : {"2500", " +2500 ", "2,500", "2 500", "2_500", "2.5E3", "2500.0"}) {
    EXPECT_EQ(ParseInteger(text).value_or(0), 2500) << text;
  }
  EXPECT_EQ(ParseInteger("\u22121.000.000").value(), -1'000'000);
  EXPECT_THAT(ParseInteger("2.000").status().message(), HasSubstr("Write 2000"));
  for (const char* text : {"", "1,0", "3,3", "2.5", "0x10", "1e99", "99999999999999999999"}) {
    EXPECT_FALSE(ParseInteger(text).ok()) << text;
  }
}

TEST(Numbers, DecimalsTakeAPointOrAComma) {
  const std::vector<std::pair<const char*, double>> numbers = {
      {"0.001", 1e-3}, {"0,001", 1e-3}, {"1E-3", 1e-3}, {"1,5e3", 1500}, {"-1.000,5", -1000.5}};
  for (const auto& [text, number] : numbers) EXPECT_EQ(ParseNumber(text).value_or(0), number);
  EXPECT_THAT(ParseNumber("1,500").status().message(), HasSubstr("1500 or 1.500"));
  for (const char* text : {"", "nan", "inf", "1e999", "0x10", "1,2,3"}) {
    EXPECT_FALSE(ParseNumber(text).ok()) << text;
  }
}

}  // namespace
}  // namespace lowtide::core
