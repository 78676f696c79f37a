// Pager: makes use of gaps. On the device it moves blocks, which compaction.h chooses, and on the
// host it gives the gaps back.

#include <algorithm>
#include <vector>

#include "runtime/memory/compaction.h"
#include "runtime/memory/device.h"
#include "runtime/memory/pager.h"

namespace lowtide::core {

bool Pager::Compact(int64_t bytes, absl::FunctionRef<bool(Buffer&)> may_move) {
  const ScopedRange range(backend_, "lowtide compact");
  const c10::Stream stream = CurrentStream(device_);
  std::vector<Extent> extents = backend_.Extents();
  for (Extent& extent : extents) {
    const auto found = by_address_.find(extent.begin);
    if (found == by_address_.end()) continue;
    Buffer& buffer = *BufferPtr(found->second);
    const bool copying = buffer.arriving || buffer.place == Place::kLeaving;
    if (buffer.streams.size() == 1 && buffer.streams[0] == stream && may_move(buffer) &&
        Movable(buffer)) {
      extent.state = copying ? Extent::State::kCopying : Extent::State::kMovable;
    }
  }
  const std::span<const Extent> clearing = ChooseClearing(extents, bytes);
  std::vector<BufferPtr> movers;
  for (const Extent& extent : clearing) {
    const auto found = by_address_.find(extent.begin);
    if (found != by_address_.end()) movers.push_back(found->second);
  }
  std::ranges::sort(movers, std::greater(), &Buffer::bytes);

  // PyTorch chooses the places. Those that it hands out inside the clearing are kept from it.
  std::vector<c10::DataPtr> plugs;
  const auto inside = [&](const c10::DataPtr& block) {
    return block.get() >= clearing.front().begin && block.get() < clearing.back().end();
  };
  for (const BufferPtr& buffer : movers) {
    c10::DataPtr block = allocator_.AllocateIfRoom(buffer->bytes);
    for (; inside(block); block = allocator_.AllocateIfRoom(buffer->bytes)) {
      plugs.push_back(std::move(block));
    }
    if (block ? !Relocate(*buffer, std::move(block)) : !Offload(*buffer) || !Evict(*buffer))
      return false;
  }
  return !clearing.empty();
}

bool Pager::Relocate(Buffer& buffer, c10::DataPtr block) {
  const c10::Storage storage = Hold(buffer);
  if (!storage || !Movable(buffer)) return false;
  link_->Await(buffer.copy, buffer.streams[0]);
  buffer.arriving = false;
  backend_.Copy(block.get(), buffer.block.get(), buffer.bytes);
  by_address_[block.get()] = buffer.shared_from_this();
  by_address_.erase(buffer.block.get());
  std::swap(buffer.block, block);
  buffer.moved = true;
  Show(buffer);
  return true;
}

bool Pager::CompactHost() {
  if (frozen() || !heap_.refused()) return false;
  PollAll();
  TrimHeap(/*at_once=*/true);
  std::vector<HostHeap::Home> quiet;
  for (const BufferPtr& buffer : All()) {
    const bool elsewhere = buffer->borrowers > 0 && buffer->borrower != std::this_thread::get_id();
    if (buffer->home != nullptr && buffer->storage && buffer->lease == Lease::kNone && !elsewhere) {
      quiet.push_back({buffer->home, buffer->bytes});
    }
  }
  link_->Finish();
  heap_.ReleaseGaps(quiet);
  return !heap_.refused();
}

}  // namespace lowtide::core
