// Where a step's time goes.

#ifndef LOWTIDE_REPORT_TIMES_H_
#define LOWTIDE_REPORT_TIMES_H_

#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/profile.h"

namespace lowtide::core {

struct Spread {
  double mean = 0;
  double median = 0;
  double deviation = 0;  // The sample standard deviation.
};

// All zero for no samples.
Spread Summarize(std::span<const double> samples);

struct PhaseTime {
  std::string name;
  Spread seconds;         // Wall time, over the profile's timed steps.
  double op_seconds = 0;  // What its ops' device times add up to.
  int64_t ops = 0;
};

// The phases that took any time, in order, and then the whole step.
std::vector<PhaseTime> PhaseTimes(const Profile& profile);

// The calls of one op in one phase with the same arguments.
struct OpGroup {
  OpId first;
  int64_t calls = 0;
  double seconds = 0;  // Device time of all calls, as is the next.
  double alone_seconds = 0;
};

// Slowest first.
std::vector<OpGroup> GroupOps(const Graph& graph);

// What all ops' device times add up to.
double OpSeconds(const Graph& graph);

// Rounded, which keeps files short.
inline double Nanoseconds(double seconds) { return std::round(seconds * 1e9); }

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_TIMES_H_
