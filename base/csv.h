// Tables in CSV files, as scripts and spreadsheets save them.

#ifndef LOWTIDE_BASE_CSV_H_
#define LOWTIDE_BASE_CSV_H_

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace lowtide::core {

struct CsvColumn {
  std::string_view name;
  bool required = true;
  bool fine = false;  // Its numbers often have three decimals, so 1.250 is not in doubt.
};

struct CsvRow {
  std::span<const CsvColumn> columns;
  std::vector<std::string> cells;  // One for each of `columns`; empty for one that is not there.
  char separator = ',';

  // Finite and above 0; or 0 for an empty cell of a column that is not required.
  absl::StatusOr<double> Positive(size_t column) const;
};

// Calls `read` on each row after the header, which is the first that names a required column.
// Columns may come in any order and case, among others, and be separated by commas, semicolons,
// tabs or bars. An error of `read`, a clause without a full stop, gets `path` and the line.
absl::Status ReadCsv(std::string_view text, const std::string& path,
                     std::span<const CsvColumn> columns,
                     const std::function<absl::Status(const CsvRow&)>& read);

}  // namespace lowtide::core

#endif  // LOWTIDE_BASE_CSV_H_
