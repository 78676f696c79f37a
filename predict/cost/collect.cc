#include "predict/cost/collect.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "graph/format.h"
#include "graph/op_times.h"
#include "predict/cost/recognize.h"

namespace lowtide::core::cost {
namespace {

class Medians {
 public:
  void Add(const std::string& device, bool cpu, const std::optional<OpShape>& shape,
           double seconds) {
    if (!shape || seconds < 1e-9) return;
    times_[{cpu ? std::string(kCpuPrefix) + device : device, *shape}].push_back(seconds);
  }

  std::vector<Measurement> Rows() {
    std::vector<Measurement> rows;
    for (auto& [key, times] : times_) {
      std::ranges::sort(times);
      rows.push_back({key.first, key.second, Timing::kDevice, times[times.size() / 2]});
    }
    return rows;
  }

 private:
  std::map<std::pair<std::string, OpShape>, std::vector<double>> times_;
};

absl::StatusOr<std::vector<Measurement>> FromProfile(const std::string& path, const Cards& cards) {
  LOWTIDE_ASSIGN_OR_RETURN(const Profile profile, LoadProfile(path));
  if (profile.prediction) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, " is a prediction. The model learns from measured profiles only."));
  }
  const absl::StatusOr<Card> card = cards.Find(profile.device.name);
  const bool tf32 = card.ok() && UsesTf32(profile.graph, *card);
  Medians medians;
  for (const Op& op : profile.graph.ops) {
    std::optional<OpShape> shape = Recognize(profile.graph, op);
    if (shape && tf32) AllowTf32(*shape);
    medians.Add(profile.device.name, !profile.device.asynchronous(), shape, op.device_seconds);
  }
  return medians.Rows();
}

std::vector<Measurement> FromCache(std::string_view text) {
  Medians medians;
  for (const auto& [key, seconds] : ParseOpTimes(text)) {
    std::optional<OpShape> shape = RecognizeCached(key);
    if (shape && key.settings.find("matmul=tf32") != std::string::npos) AllowTf32(*shape);
    const bool cpu = key.settings.find("cudnn=") == std::string::npos;
    medians.Add(key.device, cpu, shape, seconds);
  }
  return medians.Rows();
}

absl::StatusOr<std::vector<Measurement>> FromFile(const std::string& path, const Cards& cards) {
  LOWTIDE_ASSIGN_OR_RETURN(const std::string text, ReadText(path));
  const size_t start = text.find_first_not_of(" \t\r\n");
  if (start == std::string::npos) return absl::InvalidArgumentError(path + " is empty.");
  if (text[start] != '{') return ParseMeasurements(text, path);
  // Only a profile names its format; a cache is a line of JSON for each op.
  if (text.find("\"format\"") == std::string::npos && !ParseOpTimes(text).empty()) {
    return FromCache(text);
  }
  return FromProfile(path, cards);
}

}  // namespace

absl::StatusOr<std::vector<Measurement>> Collect(const std::vector<std::string>& paths,
                                                 const Cards& cards) {
  std::vector<Measurement> rows;
  for (const std::string& path : paths) {
    LOWTIDE_ASSIGN_OR_RETURN(const std::vector<Measurement> more, FromFile(path, cards));
    if (more.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(path, " has no timed ops to learn from."));
    }
    rows.insert(rows.end(), more.begin(), more.end());
  }
  return rows;
}

}  // namespace lowtide::core::cost
