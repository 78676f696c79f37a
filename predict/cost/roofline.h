// What bounds an op's time on a card, and what the network is told of the two.

#ifndef LOWTIDE_PREDICT_COST_ROOFLINE_H_
#define LOWTIDE_PREDICT_COST_ROOFLINE_H_

#include <array>
#include <cstdint>
#include <vector>

#include "predict/cost/card.h"
#include "predict/cost/data_set.h"
#include "predict/cost/workload.h"

namespace lowtide::core::cost {

// The plain roofline: the slower of arithmetic and memory, both at the data sheet's rates.
double RooflineSeconds(const Workload& work, const Card& card);

// An op's time in parts. The network gives a factor for each.
struct Terms {
  enum Index : uint8_t {
    kArithmetic,  // Matrix products.
    kChip,        // Moving data through the multiprocessors.
    kMemory,      // Moving it to and from memory.
    kStart,       // Starting a kernel on the device.
    kLaunch,      // The host's call, for Timing::kCall.
    kCount,
  };
  std::array<double, kCount> seconds = {};

  double on_chip() const { return seconds[kArithmetic] + seconds[kChip]; }
  double memory() const { return seconds[kMemory]; }
  double fixed() const { return seconds[kStart] + seconds[kLaunch]; }
  double Total() const;
  // The derivative of log Total() by the log of each part.
  std::array<double, kCount> Shares() const;
};

Terms NominalTerms(const Workload& work, const Card& card, Timing timing);

// The chip and the memory work at once, imperfectly: a little more than the longer of the two.
double Overlap(double on_chip_seconds, double memory_seconds);

// What an op that took `seconds` under the terms `from` would take under `to`. Memory's part is
// the one that physics pins down, so whatever the model missed counts as the chip's: a kernel that
// leaves the bandwidth idle gains little from more of it.
double Transfer(double seconds, const Terms& from, const Terms& to);

// The network's inputs. Of the card they tell only how full its last wave of tiles is, and whether
// it has a rate for the dtype; the rest acts through Terms. Given more, a network tells the few
// cards in its data apart, and goes astray on a new one.
std::vector<float> Features(const Workload& work, const Card& card);

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_ROOFLINE_H_
