#include "base/units.h"

#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lowtide::core {
namespace {

using ::testing::HasSubstr;

TEST(Units, ReadsSizesAsPeopleWriteThem) {
  const std::vector<std::pair<std::string, int64_t>> sizes = {{"20GiB", 20 * kGiB},
                                                              {" 20 gib\r\n", 20 * kGiB},
                                                              {"20Gi", 20 * kGiB},
                                                              {"20\u00a0GiB", 20 * kGiB},
                                                              {"20 gb", 20'000'000'000},
                                                              {"20G", 20'000'000'000},
                                                              {"1.5 GiB", 1536 * kMiB},
                                                              {"1,5 GiB", 1536 * kMiB},
                                                              {".5GiB", 512 * kMiB},
                                                              {"0,500 GiB", 512 * kMiB},
                                                              {"1.500 MB", 1'500'000},
                                                              {"1,500.5 kB", 1'500'500},
                                                              {"1.500,5 kB", 1'500'500},
                                                              {"1,500,000", 1'500'000},
                                                              {"1 500 000 bytes", 1'500'000},
                                                              {"1_500_000", 1'500'000},
                                                              {"1.5e9", 1'500'000'000},
                                                              {"2E+10", 20'000'000'000},
                                                              {"4096", 4096},
                                                              {"0", 0}};
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(ParseBytes(text).value_or(-1), bytes) << text;
}

TEST(Units, RefusesWhatIsNotASize) {
  for (const char* text : {"", " ", "GiB", ".", "-1GiB", "20 gigs", "20GiB 5", "1.2.3", "1,2,3",
                           "1 5 GiB", "0.5", "nan", "inf", "1e30", "0x10", "50%"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(ParseBytes(text).status())) << text;
  }
}

TEST(Units, SpellsOutBothReadingsOfWhatIsAmbiguous) {
  EXPECT_THAT(ParseBudget("1,500 MB").status().message(), HasSubstr("1500 or 1.500"));
  EXPECT_THAT(ParseBudget("0.5").status().message(), HasSubstr("50%"));
}

TEST(Units, ResolvesBudgets) {
  EXPECT_EQ(ParseBudget(" 50 % ")->Resolve(1000, 4000), 500);
  EXPECT_EQ(ParseBudget("12,5%")->Resolve(1000, 4000), 125);
  EXPECT_EQ(ParseBudget("2 kB")->Resolve(1000, 4000), 2000);
  EXPECT_EQ(ParseBudget("AUTO")->Resolve(1000, 4000), 3680);
  for (const char* text : {"0", "0%", "-5%", "%", "half"})
    EXPECT_FALSE(ParseBudget(text).ok()) << text;
}

TEST(Units, PrintsThreeDigits) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(kMiB - 1), "1.00 MiB");
  EXPECT_EQ(FormatBytes(-1536 * kMiB), "-1.50 GiB");
  EXPECT_EQ(FormatBytes(100 * kGiB - 1), "100 GiB");
  EXPECT_EQ(FormatSeconds(0.1424), "142 ms");
  EXPECT_EQ(FormatSeconds(0.99999), "1.00 s");
  EXPECT_EQ(FormatSeconds(12.34e-6), "12.3 us");
}

}  // namespace
}  // namespace lowtide::core
