// Pieces of text for a terminal: safe names, ratios and aligned tables.

#ifndef LOWTIDE_REPORT_TEXT_H_
#define LOWTIDE_REPORT_TEXT_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lowtide::core {

// `text` with control characters and broken UTF-8 written as \xNN, so that a name from a file
// cannot move the cursor or start a line.
std::string Printable(std::string_view text);

std::string FormatShare(double part, double whole);             // "42.1%"; "-" if `whole` is 0.
std::string FormatChange(double before, double after);          // "+12.0%"; "-" if `before` is 0.
std::string FormatCount(int64_t count, std::string_view noun);  // "1 op", "3 ops"

class Table {
 public:
  enum class Align : uint8_t { kLeft, kRight };
  struct Column {
    std::string title;
    Align align = Align::kRight;
  };

  // A longer cell loses its middle.
  static constexpr size_t kMaxCellWidth = 56;

  explicit Table(std::vector<Column> columns);

  // Cells are made printable. Missing ones are blank, and those past the last column are left out.
  void Add(const std::vector<std::string>& cells);

  bool empty() const { return rows_.empty(); }

  // Indented lines that each end in a newline. Blank titles and blank columns are left out.
  std::string Text() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

Table::Column Left(std::string title);
Table::Column Right(std::string title);

// A blank line, the title and the table; nothing if the table has no rows.
std::string Section(const std::string& title, const Table& table);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_TEXT_H_
