#include "base/csv.h"

#include <algorithm>
#include <csv.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"

namespace lowtide::core {
namespace {

constexpr int kMostLinesAboveHeader = 20;

struct Line {
  int64_t number = 0;
  std::vector<std::string> cells;
};

// Without spaces, also the no-break ones of web pages, and quotes that a space had hidden.
std::string Trimmed(const std::string& cell) {
  std::string text = absl::StrReplaceAll(cell, {{"\xC2\xA0", " "}});
  const bool padded = text.starts_with(' ');
  absl::StripAsciiWhitespace(&text);
  const bool quoted = padded && text.size() > 1 && text.front() == '"' && text.back() == '"';
  return quoted ? text.substr(1, text.size() - 2) : text;
}

// Stops once `visit` returns false.
void ForEachLine(std::string_view text, char separator, const std::function<bool(Line)>& visit) {
  csv::CSVFormat format;
  format.delimiter(separator).no_header().variable_columns(csv::VariableColumnPolicy::KEEP);
  int64_t number = 0;
  for (const csv::CSVRow& row : csv::parse(text, format)) {
    std::vector<std::string> cells = row;
    for (std::string& cell : cells) {
      number += std::ranges::count(cell, '\n');
      cell = Trimmed(cell);
    }
    if (!visit({++number, std::move(cells)})) return;
  }
}

std::vector<std::string> AsNames(std::vector<std::string> cells) {
  for (std::string& cell : cells) {
    cell = absl::StrReplaceAll(absl::AsciiStrToLower(cell), {{" ", "_"}, {"-", "_"}});
  }
  return cells;
}

// Of the first lines, under each separator, the one that names most of the required columns.
std::pair<Line, char> FindHeader(std::string_view text, std::span<const CsvColumn> columns) {
  constexpr size_t kMostHeaderBytes = 1U << 16U;
  std::pair<Line, char> best = {{}, ','};
  int64_t most = 0;
  for (const char separator : {',', ';', '\t', '|'}) {
    ForEachLine(text.substr(0, kMostHeaderBytes), separator, [&](Line line) {
      line.cells = AsNames(line.cells);
      const int64_t found = std::ranges::count_if(columns, [&line](const CsvColumn& column) {
        return column.required && std::ranges::count(line.cells, column.name) > 0;
      });
      if (found > most) best = {line, separator};
      most = std::max(most, found);
      return line.number < kMostLinesAboveHeader;
    });
  }
  return best;
}

absl::Status CheckHeader(const std::vector<std::string>& header, const std::string& path,
                         std::span<const CsvColumn> columns) {
  std::vector<std::string> required;
  std::vector<std::string> missing;
  for (const CsvColumn& column : columns) {
    const std::string name(column.name);
    const int64_t count = std::ranges::count(header, name);
    if (count > 1) {
      return absl::InvalidArgumentError(absl::StrCat(path, " has two columns named ", name, "."));
    }
    if (column.required) required.push_back(name);
    if (column.required && count == 0) missing.push_back(name);
  }
  if (missing.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      path, " is missing the column", missing.size() > 1 ? "s " : " ", absl::StrJoin(missing, ", "),
      ". It must be a CSV file whose header names ", absl::StrJoin(required, ", "), "."));
}

}  // namespace

absl::StatusOr<double> CsvRow::Positive(size_t column) const {
  std::string cell = cells[column];
  if (cell.empty() && !columns[column].required) return 0;
  const std::string fault = absl::StrCat(std::string(columns[column].name), " is '", cell, "', ");
  if (const size_t sign = cell.find_first_of(".,"); sign != std::string::npos) {
    // Semicolons separate the cells where a comma is the decimal sign.
    const bool decimal = columns[column].fine && (cell[sign] == '.' || separator == ';');
    if (!decimal && sign + 4 == cell.size() && sign <= 3 && cell[0] != '0' &&
        absl::ascii_isdigit(cell[sign + 2])) {
      return absl::InvalidArgumentError(
          fault + "which can be read in two ways: write it as 1250 or as 1.25");
    }
    if (separator != ',') cell[sign] = '.';
  }
  constexpr double kLeast = 1e-9;
  constexpr double kMost = 1e18;
  double number = 0;
  if (absl::SimpleAtod(cell, &number) && number >= kLeast && number <= kMost) return number;
  return absl::InvalidArgumentError(fault + "which is not a plain number above 0, such as 1250.5");
}

absl::Status ReadCsv(std::string_view text, const std::string& path,
                     std::span<const CsvColumn> columns,
                     const std::function<absl::Status(const CsvRow&)>& read) {
  const std::pair<Line, char> top = FindHeader(text, columns);
  const std::vector<std::string>& header = top.first.cells;
  LOWTIDE_RETURN_IF_ERROR(CheckHeader(header, path, columns));
  const auto place = [&header](std::string_view name) {
    return static_cast<size_t>(std::ranges::find(header, name) - header.begin());
  };
  const auto filled = [](const std::string& cell) { return !cell.empty(); };

  CsvRow row{.columns = columns, .cells = {}, .separator = top.second};
  const auto take = [&](std::vector<std::string> cells) {
    // The cell after the last stands for any column that the file lacks.
    cells.resize(std::max(cells.size(), header.size() + 1));
    if (std::any_of(cells.begin() + std::ssize(header), cells.end(), filled)) {
      return absl::InvalidArgumentError("it has more cells than the header");
    }
    if (const std::string& version = cells[place("format_version")];
        !version.empty() && version != "1" && version != "1.0") {
      return absl::InvalidArgumentError(
          absl::StrCat("format_version is ", version, ", and this Lowtide reads 1: upgrade it"));
    }
    row.cells.clear();
    for (const CsvColumn& column : columns) row.cells.push_back(cells[place(column.name)]);
    return read(row);
  };
  absl::Status status;
  ForEachLine(text, row.separator, [&](const Line& line) {
    // A header comes again where files were joined.
    if (line.number <= top.first.number || std::ranges::none_of(line.cells, filled) ||
        line.cells[0].starts_with('#') || AsNames(line.cells) == header) {
      return true;
    }
    if (const absl::Status fault = take(line.cells); !fault.ok()) {
      status = absl::InvalidArgumentError(
          absl::StrCat(path, ", line ", line.number, ": ", fault.message(), "."));
    }
    return status.ok();
  });
  return status;
}

}  // namespace lowtide::core
