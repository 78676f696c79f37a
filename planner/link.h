// When one direction of the host link is free.

#ifndef LOWTIDE_PLANNER_LINK_H_
#define LOWTIDE_PLANNER_LINK_H_

#include <vector>

namespace lowtide::core {

class LinkCalendar {
 public:
  // The start of the first free stretch of `seconds` from `time` on.
  double FirstFit(double time, double seconds) const;
  // The start of the last free stretch of `seconds` that is over by `time`.
  double LastFit(double time, double seconds) const;

  void Book(double start, double seconds);
  void Clear() { booked_.clear(); }

 private:
  struct Stretch {
    double begin = 0;
    double end = 0;
  };
  std::vector<Stretch> booked_;  // In order and apart.
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_LINK_H_
