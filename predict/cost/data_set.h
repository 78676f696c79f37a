// Measured op times, and their CSV files; see docs/prediction.md.

#ifndef LOWTIDE_PREDICT_COST_DATA_SET_H_
#define LOWTIDE_PREDICT_COST_DATA_SET_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "predict/cost/card.h"
#include "predict/cost/workload.h"

namespace lowtide::core::cost {

enum class Timing : uint8_t {
  kCall,    // From the call on an idle device, so the host's time to launch it counts.
  kDevice,  // The device's time alone, as in a profile.
};

// A row of a file.
struct Measurement {
  std::string device;
  OpShape shape;
  Timing timing = Timing::kCall;
  double seconds = 0;
};

absl::StatusOr<std::vector<Measurement>> ParseMeasurements(std::string_view text,
                                                           const std::string& path);
absl::Status SaveMeasurements(const std::vector<Measurement>& rows, const std::string& path);

// A row as the model takes it.
struct Sample {
  int card = 0;  // An index into DataSet::cards.
  Workload work;
  Timing timing = Timing::kCall;
  double seconds = 0;
  // Of the op and its sizes, so the same on every device and in every run. Splits go by it.
  uint64_t hash = 0;

  // One shape in ten, which training leaves out to be tested on.
  bool held_out() const { return hash % 10 == 0; }
};

struct DataSet {
  std::vector<Card> cards;
  std::vector<Sample> samples;

  template <typename Predicate>
  DataSet Where(Predicate keep) const {
    DataSet part{.cards = cards, .samples = {}};
    for (const Sample& sample : samples) {
      if (keep(sample)) part.samples.push_back(sample);
    }
    return part;
  }
};

// Fails if there are no rows, or one is of an unknown device.
absl::StatusOr<DataSet> MakeDataSet(const std::vector<Measurement>& rows, const Cards& cards);

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_DATA_SET_H_
