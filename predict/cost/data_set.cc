#include "predict/cost/data_set.h"

#include <zlib.h>

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/csv.h"
#include "base/files.h"
#include "base/status.h"
#include "graph/tensor_type.h"

namespace lowtide::core::cost {
namespace {

enum SampleColumn : uint8_t { kDeviceName, kOp, kDtype, kShape, kMilliseconds, kTiming, kBytes };
constexpr auto kSampleColumns = std::to_array<CsvColumn>({{"device"},
                                                          {"op"},
                                                          {"dtype"},
                                                          {"shape"},
                                                          {.name = "milliseconds", .fine = true},
                                                          {"timing", false},
                                                          {"bytes", false}});

absl::StatusOr<Measurement> ReadRow(const CsvRow& row) {
  Measurement read;
  read.device = row.cells[kDeviceName];
  if (read.device.empty()) return absl::InvalidArgumentError("device is empty");
  read.shape.op = absl::AsciiStrToLower(row.cells[kOp]);
  read.shape.dtype = ParseDtype(absl::AsciiStrToLower(row.cells[kDtype])).name;
  const std::string sizes = absl::StrReplaceAll(row.cells[kShape], {{"\u00d7", "x"}, {"X", "x"}});
  for (const absl::string_view size : absl::StrSplit(sizes, 'x')) {
    if (!absl::SimpleAtoi(size, &read.shape.sizes.emplace_back())) {
      return absl::InvalidArgumentError(
          absl::StrCat("shape is '", sizes, "', which is not sizes such as 512x1024"));
    }
  }
  const std::string timing = absl::AsciiStrToLower(row.cells[kTiming]);
  if (!timing.empty() && timing != "call" && timing != "device") {
    return absl::InvalidArgumentError(absl::StrCat("timing is '", timing, "', not call or device"));
  }
  read.timing = timing == "device" ? Timing::kDevice : Timing::kCall;
  LOWTIDE_ASSIGN_OR_RETURN(const double milliseconds, row.Positive(kMilliseconds));
  read.seconds = milliseconds / 1e3;
  LOWTIDE_ASSIGN_OR_RETURN(read.shape.bytes, row.Positive(kBytes));
  LOWTIDE_RETURN_IF_ERROR(WorkloadOf(read.shape).status());
  return read;
}

// A spreadsheet would run a name that starts like a formula; a space before it is lost in reading.
std::string Quoted(const std::string& name) {
  return absl::StrCat(name.find_first_of("=+-@") == 0 ? "\" " : "\"",
                      absl::StrReplaceAll(name, {{"\"", "\"\""}}), "\"");
}

uint64_t Hash(const OpShape& shape) {
  const std::string text = absl::StrCat(shape.op, " ", absl::StrJoin(shape.sizes, "x"));
  return crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
}

}  // namespace

absl::StatusOr<std::vector<Measurement>> ParseMeasurements(std::string_view text,
                                                           const std::string& path) {
  std::vector<Measurement> rows;
  const auto add = [&rows](const CsvRow& row) {
    LOWTIDE_ASSIGN_OR_RETURN(rows.emplace_back(), ReadRow(row));
    return absl::OkStatus();
  };
  LOWTIDE_RETURN_IF_ERROR(ReadCsv(text, path, kSampleColumns, add));
  return rows;
}

absl::Status SaveMeasurements(const std::vector<Measurement>& rows, const std::string& path) {
  std::string text = "device,op,dtype,shape,milliseconds,timing,bytes,format_version\n";
  for (const Measurement& row : rows) {
    absl::StrAppendFormat(&text, "%s,%s,%s,%s,%.6g,%s,%s,1\n", Quoted(row.device), row.shape.op,
                          row.shape.dtype, absl::StrJoin(row.shape.sizes, "x"), row.seconds * 1e3,
                          row.timing == Timing::kDevice ? "device" : "call",
                          row.shape.bytes > 0 ? absl::StrFormat("%.0f", row.shape.bytes) : "");
  }
  return WriteFile(path, text);
}

absl::StatusOr<DataSet> MakeDataSet(const std::vector<Measurement>& rows, const Cards& cards) {
  if (rows.empty()) return absl::InvalidArgumentError("The data set has no rows.");
  DataSet data;
  absl::flat_hash_map<std::string, int> indices;
  for (const Measurement& row : rows) {
    const auto [index, added] = indices.try_emplace(row.device);
    if (added) {
      LOWTIDE_ASSIGN_OR_RETURN(const Card card, cards.Find(row.device));
      const auto known = std::ranges::find(data.cards, card.name, &Card::name);
      index->second = static_cast<int>(known - data.cards.begin());
      if (known == data.cards.end()) data.cards.push_back(card);
    }
    LOWTIDE_ASSIGN_OR_RETURN(const Workload work, WorkloadOf(row.shape));
    data.samples.push_back({index->second, work, row.timing, row.seconds, Hash(row.shape)});
  }
  return data;
}

}  // namespace lowtide::core::cost
