// Tells whether anything has taken a storage's address in order to write to it: `data_ptr`, NumPy,
// DLPack, a Triton launch, or an op that Lowtide did not see. It is blind to `const_data_ptr`.

#ifndef LOWTIDE_RUNTIME_HOOKS_TRIPWIRE_H_
#define LOWTIDE_RUNTIME_HOOKS_TRIPWIRE_H_

#include <c10/core/StorageImpl.h>

#include "absl/status/status.h"

namespace lowtide::core {

class Alarm {
 public:
  virtual ~Alarm() = default;
  // The storage's address is about to be handed out, and must not change.
  virtual void Ring(c10::StorageImpl& storage) = 0;
};

// The storage's pointer must be its own context, as an allocator's is. With an alarm, the wire must
// be cleared before the storage dies.
void SetWire(c10::StorageImpl& storage, Alarm* alarm = nullptr);

// Whether it is set and has not been tripped.
bool HasWire(c10::StorageImpl& storage);

// Leaves the storage as if it never had one.
void ClearWire(c10::StorageImpl& storage, bool had_alarm);

// Fails if this PyTorch does not behave as these expect.
absl::Status CheckTripwire();

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_HOOKS_TRIPWIRE_H_
