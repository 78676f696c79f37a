// Catches writes that nothing announces: a Triton kernel called outside any autograd function, or
// NumPy on a tensor's memory.
//
// In an audited step, each value that a recipe makes or reads is sealed with a checksum, which is
// checked before anything relies on it. That waits for the device at every op, so only a run's
// first step is audited. The ops around a broken seal get no recipes from then on.

#ifndef LOWTIDE_RUNTIME_AUDITOR_H_
#define LOWTIDE_RUNTIME_AUDITOR_H_

#include <cstdint>

#include "absl/container/flat_hash_set.h"
#include "runtime/tracked.h"

namespace lowtide::core {

class Auditor {
 public:
  // The op with `signature` has made `value`, or is about to read it.
  static void Seal(Tracked& value, uint64_t signature);

  // Marks the value as lost if its bytes have changed since it was sealed.
  void Check(Tracked& value);

  bool Trusts(uint64_t signature) const { return !suspects_.contains(signature); }

 private:
  absl::flat_hash_set<uint64_t> suspects_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_AUDITOR_H_
