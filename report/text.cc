#include "report/text.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace lowtide::core {
namespace {

bool IsContinuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

// The length of the printable character that starts `text`; 0 if there is none.
size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return absl::ascii_iscntrl(lead) ? 0 : 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t length = 2U + (lead >= 0xE0 ? 1U : 0U) + (lead >= 0xF0 ? 1U : 0U);
  if (text.size() < length || !std::ranges::all_of(text.substr(1, length - 1), IsContinuation)) {
    return 0;
  }
  // After these leads, a second byte out of range is a C1 control, an overlong form, a surrogate or
  // past the last code point.
  const auto second = static_cast<unsigned char>(text[1]);
  const bool low =
      ((lead == 0xC2 || lead == 0xE0) && second < 0xA0) || (lead == 0xF0 && second < 0x90);
  const bool high = (lead == 0xED && second >= 0xA0) || (lead == 0xF4 && second >= 0x90);
  return low || high ? 0 : length;
}

size_t Width(std::string_view text) {
  return text.size() - static_cast<size_t>(std::ranges::count_if(text, IsContinuation));
}

// Where the character at `position` starts.
size_t Offset(std::string_view text, size_t position) {
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (!IsContinuation(text[offset]) && position-- == 0) return offset;
  }
  return text.size();
}

std::string Shorten(const std::string& text) {
  const size_t width = Width(text);
  if (width <= Table::kMaxCellWidth) return text;
  constexpr size_t kHalf = (Table::kMaxCellWidth - 3) / 2;
  return absl::StrCat(text.substr(0, Offset(text, kHalf)), "...",
                      text.substr(Offset(text, width - kHalf)));
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length == 0) {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<unsigned char>(text[0]));
    } else {
      result += text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string FormatShare(double part, double whole) {
  return whole > 0 ? absl::StrFormat("%.1f%%", 100 * part / whole) : "-";
}

std::string FormatChange(double before, double after) {
  return before > 0 ? absl::StrFormat("%+.1f%%", 100 * (after - before) / before) : "-";
}

std::string FormatCount(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", std::string(noun), count == 1 ? "" : "s");
}

Table::Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

void Table::Add(const std::vector<std::string>& cells) {
  std::vector<std::string>& row = rows_.emplace_back(columns_.size());
  for (size_t i = 0; i < std::min(cells.size(), row.size()); ++i) {
    row[i] = Shorten(Printable(cells[i]));
  }
}

std::string Table::Text() const {
  std::vector<std::string> titles;
  std::vector<size_t> widths;
  for (size_t i = 0; i < columns_.size(); ++i) {
    size_t width = 0;
    for (const auto& row : rows_) width = std::max(width, Width(row[i]));
    titles.push_back(columns_[i].title);
    widths.push_back(width == 0 ? 0 : std::max(width, Width(titles[i])));
  }

  std::string text;
  const auto append = [&](const std::vector<std::string>& row) {
    std::string line;
    for (size_t i = 0; i < columns_.size(); ++i) {
      if (widths[i] == 0) continue;
      const std::string padding(widths[i] - Width(row[i]), ' ');
      const bool left = columns_[i].align == Align::kLeft;
      absl::StrAppend(&line, "  ", left ? row[i] : padding, left ? padding : row[i]);
    }
    absl::StripTrailingAsciiWhitespace(&line);
    if (!line.empty()) absl::StrAppend(&text, line, "\n");
  };
  append(titles);
  for (const auto& row : rows_) append(row);
  return text;
}

Table::Column Left(std::string title) { return {std::move(title), Table::Align::kLeft}; }
Table::Column Right(std::string title) { return {std::move(title), Table::Align::kRight}; }

std::string Section(const std::string& title, const Table& table) {
  return table.empty() ? "" : absl::StrCat("\n", title, "\n", table.Text());
}

}  // namespace lowtide::core
