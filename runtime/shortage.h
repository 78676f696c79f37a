// What a program is told when neither the device nor the host has room.

#ifndef LOWTIDE_RUNTIME_SHORTAGE_H_
#define LOWTIDE_RUNTIME_SHORTAGE_H_

#include <span>
#include <string>

#include "runtime/memory/buffer.h"
#include "runtime/memory/host_heap.h"
#include "runtime/observer.h"

namespace lowtide::core {

std::string ShortageText(const HostHeap::Usage& host, std::span<const BufferPtr> buffers,
                         const Observer& observer);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_SHORTAGE_H_
