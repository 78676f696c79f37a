// Predicts how far the allocator's count is about to rise, so that room can be made beforehand.

#ifndef LOWTIDE_RUNTIME_HEADROOM_H_
#define LOWTIDE_RUNTIME_HEADROOM_H_

#include <cstdint>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "runtime/backend.h"
#include "runtime/call_identity.h"

namespace lowtide::core {

struct Need {
  int64_t likely_bytes = 0;
  int64_t possible_bytes = 0;
};

// One call, from the estimate before it to the lesson after it.
struct CallSizes {
  CallIdentity id;
  std::optional<int64_t> known_bytes;
  int64_t guess_bytes = 0;
  bool tunes = false;  // A region's first run, which tries kernels on copies of what they write.
};

class Headroom {
 public:
  explicit Headroom(Backend& backend) : backend_(backend) {}

  void BeginStep(bool planned);

  // From the last call with the same sizes, else from the plan, else generously from the arguments.
  Need Estimate(const Call& call, CallSizes& sizes, std::optional<int64_t> planned_bytes);
  void Learn(const CallSizes& sizes, int64_t need_bytes);

  // Tensor subclasses, compiled regions and sharded weights allocate between ops. With no plan that
  // knows of it, room is kept for the most that has come so in this step's forward pass.
  void BeforeForwardOp();
  void AfterOp();

  // Adds what may be allocated at any moment, and what the allocator may round up by.
  Need Pad(Need need) const;

 private:
  std::optional<int64_t> Scale(const CallSizes& sizes) const;
  Need Guess(const Call& call, const CallSizes& sizes) const;

  Backend& backend_;
  absl::flat_hash_map<uint64_t, int64_t> by_sizes_;
  absl::flat_hash_map<uint64_t, double> ratios_;  // By signature: the need over the guess.
  absl::flat_hash_set<int64_t> tuned_;            // The code of regions that have run.

  // Of this step.
  bool planned_ = false;
  bool erratic_ = false;  // It has run an op whose output's size follows the data.
  std::optional<int64_t> bytes_after_op_;
  int64_t unseen_bytes_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_HEADROOM_H_
