// Numbers and lists of them, as people type and paste them. Text that can be read in two ways is
// refused, with both readings.

#ifndef LOWTIDE_BASE_NUMBERS_H_
#define LOWTIDE_BASE_NUMBERS_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace lowtide::core {

// In lower case, with typographic spaces and signs as plain ones, and no needless spaces.
std::string Tidy(std::string_view text);

// The error "`text` `fault`. `way_out`", with the text quoted and cut short.
absl::Status RefuseText(std::string_view text, const std::string& fault,
                        const std::string& way_out);

// "0.5", "0,5", "-1e-3", "1,500.5". It is finite.
absl::StatusOr<double> ParseNumber(std::string_view text);

// "-3", "1,024", "1_024", "1e3".
absl::StatusOr<int64_t> ParseInteger(std::string_view text);

// "4,8,12", "4 8 12", "4;8;12", "[4, 8, 12]", "512, 1,024". Empty text is an empty list.
absl::StatusOr<std::vector<int64_t>> ParseIntegers(std::string_view text);

// The same, and "32x3x224", "32*3*224", "torch.Size([32, 3])". Only "()" or "[]" is empty.
absl::StatusOr<std::vector<int64_t>> ParseShape(std::string_view text);

}  // namespace lowtide::core

#endif  // LOWTIDE_BASE_NUMBERS_H_
