// What changed between two profiles.

#ifndef LOWTIDE_REPORT_DIFF_H_
#define LOWTIDE_REPORT_DIFF_H_

#include <string>
#include <vector>

#include "graph/profile.h"

namespace lowtide::core {

// Seconds or bytes, as its list says. What one profile lacks is 0 there.
struct Change {
  std::string name;
  double before = 0;
  double after = 0;
};

// Phases are in order, and the other lists have the largest change first. Lists of bytes are empty
// unless both profiles measured memory.
struct ProfileDiff {
  // Median wall times if both profiles have them, and otherwise the ops' times.
  std::vector<Change> phase_seconds;
  std::vector<Change> op_seconds;      // By phase and name, whatever the sizes.
  std::vector<Change> module_seconds;  // Of each module's own ops.
  std::vector<Change> peak_bytes;      // The whole peak, and then by kind.
  std::vector<Change> module_saved_bytes;
};

ProfileDiff Diff(const Profile& before, const Profile& after);

std::string DiffText(const Profile& before, const Profile& after);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_DIFF_H_
