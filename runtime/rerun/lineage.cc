// Lineage: which value each storage holds. Claims, drops and reruns are in lineage_claims.cc.

#include "runtime/rerun/lineage.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "runtime/hooks/dispatcher.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

constexpr size_t kFirstSweep = 1024;

}  // namespace

Lineage::Lineage(c10::Device device, Pager& pager, OnSpoiled on_spoiled)
    : backend_(Backend::For(device)),
      pager_(pager),
      on_spoiled_(std::move(on_spoiled)),
      compute_(CurrentStream(device)),
      sweep_at_(kFirstSweep) {
  pager_.set_guardian(*this);
}

TrackedPtr Lineage::Lookup(const c10::Storage& storage) const {
  const auto found = values_.find(storage.unsafeGetStorageImpl());
  return found == values_.end() ? nullptr : found->second;
}

TrackedPtr Lineage::Of(const Buffer& buffer) const {
  const auto found =
      buffer.storage ? values_.find(buffer.storage->_unsafe_get_target()) : values_.end();
  return found != values_.end() && found->second->buffer.get() == &buffer ? found->second : nullptr;
}

TrackedPtr Lineage::Add(const c10::Storage& storage, BufferPtr buffer) {
  if (values_.size() >= sweep_at_) Sweep();
  auto value = std::make_shared<Tracked>();
  Bind(*value, storage, std::move(buffer));
  return value;
}

void Lineage::Bind(Tracked& value, const c10::Storage& storage, BufferPtr buffer) {
  TrackedPtr alive = value.shared_from_this();
  Unbind(value);
  value.storage = storage.getWeakStorageImpl();
  value.trips = buffer ? buffer->trips : 0;
  value.buffer = std::move(buffer);
  value.storage_bytes = storage.nbytes();
  value.bytes = backend_.RoundedBytes(static_cast<int64_t>(value.storage_bytes));
  values_[storage.unsafeGetStorageImpl()] = std::move(alive);
}

void Lineage::Unbind(Tracked& value) {
  const TrackedPtr alive = value.shared_from_this();
  if (value.storage) values_.erase(value.storage->_unsafe_get_target());
  value.storage.reset();
  if (const BufferPtr buffer = std::exchange(value.buffer, nullptr)) pager_.Guard(*buffer, false);
}

void Lineage::Sweep() {
  absl::erase_if(values_, [](const auto& entry) {
    Tracked& value = *entry.second;
    if (value.present() || value.claimed()) return false;
    value.storage.reset();
    value.buffer = nullptr;
    return true;
  });
  sweep_at_ = std::max(kFirstSweep, 2 * values_.size());
}

void Lineage::ForgetRecipes() {
  for (const auto& [storage, value] : values_) {
    if (!value->armed) value->recipe = nullptr;
  }
  Sweep();
}

void Lineage::EndStep() {
  ForgetRecipes();
  for (const auto& [storage, value] : values_) {
    value->place = -1;
    value->producer = value->origin = {};
    value->external = true;
  }
  backend_.Sweep();
}

bool Lineage::Intact(const Tracked& value) const {
  const BufferPtr buffer = value.buffer;
  if (!buffer || !value.present()) return !value.present();
  pager_.Poll(*buffer);
  // If that has rescued it, it is in another buffer now.
  return value.buffer != buffer || (buffer->trips == value.trips && buffer->place != Place::kGone);
}

bool Lineage::Trusted(const Tracked& value) const {
  return value.present() && Intact(value) && value.buffer && value.buffer->lease == Lease::kNone &&
         (value.weight || !value.buffer->exposed);
}

// The storage and autograd's claims pass to a new value. The old one is left without bytes.
TrackedPtr Lineage::Succeed(const TrackedPtr& value) {
  const c10::Storage storage = value->Find();
  BufferPtr buffer = value->buffer;
  auto next = std::make_shared<Tracked>();
  next->weight = value->weight;
  next->external = value->external;
  next->refilled = value->refilled;
  next->place = std::exchange(value->place, -1);
  next->origin = value->origin;
  next->recorded = value->recorded;
  next->recording = value->recording;
  Unbind(*value);
  Bind(*next, storage, std::move(buffer));
  next->saves.swap(value->saves);
  for (Claim* claim : next->saves) claim->value = next;
  if (next->claimed()) Keep(*next);
  value->held = {};
  Account(*value);
  return next;
}

// If a rerun may still read it, the old value lives on in a copy.
TrackedPtr Lineage::End(const TrackedPtr& value, bool intact) {
  c10::Storage rescued;
  if (intact && (value->readers > 0 || value->planned) && !value->armed) {
    const c10::Storage in_use = value->Find();
    const c10::Stream writer = CurrentStream(compute_.device());
    const c10::StreamGuard on_compute(compute_);
    rescued = pager_.Clone(*BufferPtr(value->buffer));
    Order(compute_, writer);
  }
  TrackedPtr next = Succeed(value);
  if (rescued) {
    Bind(*value, rescued, pager_.Find(rescued));
    value->weight = false;
    Keep(*value);
  }
  Settle(*value);
  return next;
}

TrackedPtr Lineage::Overwrite(const TrackedPtr& value) {
  return End(value, Intact(*value) && value->buffer);
}

TrackedPtr Lineage::Spoil(const TrackedPtr& value) {
  TrackedPtr next = Overwrite(value);
  on_spoiled_(next);
  return next;
}

void Lineage::Rescue(Buffer& buffer) {
  const TrackedPtr value = Of(buffer);
  pager_.Guard(buffer, false);
  if (!value) return;
  const Unintercepted unseen;
  on_spoiled_(End(value, /*intact=*/true));
}

TrackedPtr Lineage::Refresh(TrackedPtr value, BufferPtr buffer) {
  const c10::Storage storage = value->Find();
  const bool intact = !value->buffer || Intact(*value);
  value = Lookup(storage);  // It may just have been rescued.
  if (!intact) value = Spoil(value);
  if (value->buffer == buffer && value->storage_bytes == storage.nbytes()) return value;
  // Its memory has been replaced. No recipe may take the new bytes for the old.
  if (intact) value = End(value, /*intact=*/false);
  Bind(*value, storage, std::move(buffer));
  return value;
}

}  // namespace lowtide::core
