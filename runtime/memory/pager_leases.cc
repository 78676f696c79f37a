// Pager: what it does about addresses that raw code has taken.

#include <algorithm>

#include "runtime/memory/pager.h"

namespace lowtide::core {
namespace {

// Leases that outlast a step. They are kept here, as a storage may have no buffer yet or no more.
class Promises {
 public:
  static Promises& Get() {
    static auto& promises = *new Promises;
    return promises;
  }

  void Add(const c10::Storage& storage, Lease lease) {
    const std::scoped_lock lock(mutex_);
    if (entries_.size() >= sweep_at_) {
      absl::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
      sweep_at_ = 2 * entries_.size() + 1;
    }
    const Entry fresh{storage.getWeakStorageImpl(), lease};
    Entry& entry = entries_.try_emplace(storage.unsafeGetStorageImpl(), fresh).first->second;
    entry.lease = std::max(entry.lease, lease);
  }

  Lease Of(const c10::Storage& storage) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(storage.unsafeGetStorageImpl());
    return found == entries_.end() ? Lease::kNone : found->second.lease;
  }

 private:
  struct Entry {
    WeakStorage storage;  // Keeps its key from being reused.
    Lease lease;
  };

  std::mutex mutex_;
  absl::flat_hash_map<const c10::StorageImpl*, Entry> entries_;
  size_t sweep_at_ = 0;
};

// NumPy makes a storage one that cannot be resized.
bool MayHaveArray(const c10::StorageImpl& storage) {
  return storage.device().is_cpu() && !storage.resizable();
}

}  // namespace

void Pager::Promise(const c10::Storage& storage, Lease lease) {
  Promises::Get().Add(storage, lease);
  for (Pager* pager : pagers_) {
    if (pager == nullptr || pager->device_ != storage.device() || pager->abandoned_) continue;
    const std::scoped_lock lock(pager->lock_);
    pager->Drain();
    const BufferPtr buffer = pager->Find(storage);
    if (!buffer) continue;
    pager->Recall(*buffer);
    pager->Grant(*buffer, lease);
  }
}

Lease Pager::FirstLease(const c10::Storage& storage, Origin origin) {
  if (frozen()) return Lease::kLife;
  if (origin < Origin::kWeight) return Lease::kNone;
  if (origin == Origin::kWork) return Lease::kWork;
  if (!has_older_graphs_) has_older_graphs_ = backend_.HasPrivatePools();
  if (*has_older_graphs_) return Lease::kLife;
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  // A weight that was loaded from a file has no allocator, and so cannot be resized either.
  if (origin == Origin::kWeight && impl.allocator() == nullptr) {
    impl.set_allocator(backend_.allocator());
    impl.set_resizable(true);
  }
  return std::max(Promises::Get().Of(storage), MayHaveArray(impl) ? Lease::kAlias : Lease::kNone);
}

void Pager::Ring(c10::StorageImpl& storage) {
  if (abandoned_) return;
  const std::scoped_lock lock(lock_);
  const auto found = by_address_.find(storage._mutable_data_ptr_no_checks().get());
  if (found != by_address_.end()) Poll(*BufferPtr(found->second));
}

void Pager::Poll(Buffer& buffer) {
  if (buffer.wire == Buffer::Wire::kOff) return;
  c10::StorageImpl& storage = *buffer.storage->_unsafe_get_target();
  if (HasWire(storage) || buffer.storage->expired()) return;
  const bool alarmed = std::exchange(buffer.wire, Buffer::Wire::kOff) == Buffer::Wire::kAlarmed;
  Grant(buffer, MayHaveArray(storage) ? Lease::kAlias : Lease::kStep);
  if (alarmed) ClearWire(storage, /*had_alarm=*/true);
}

void Pager::PollAll() {
  for (const BufferPtr& buffer : All()) Poll(*buffer);
}

void Pager::Grant(Buffer& buffer, Lease lease) {
  Poll(buffer);
  const c10::Storage storage = Hold(buffer);
  if (frozen()) lease = Lease::kLife;
  if (lease == Lease::kLife && storage) Promises::Get().Add(storage, lease);
  buffer.lease = std::max(buffer.lease, lease);
  if (buffer.guarded) guardian_->Rescue(buffer);
  ++buffer.trips;
  buffer.exposed = true;
  if (!storage || buffer.place == Place::kGone) return;
  // Whichever copy the program cannot see may go stale.
  if (buffer.place == Place::kLeaving) Move(buffer, Place::kDevice);
  if (buffer.place == Place::kBoth && buffer.borrowers == 0) Move(buffer, Place::kHome);
  Show(buffer);
}

void Pager::Revoke(Buffer& buffer, Lease longest) {
  Poll(buffer);
  if (buffer.lease == Lease::kNone || buffer.borrowers > 0 || frozen()) return;
  const c10::Storage storage = Hold(buffer);
  if (!storage) return;
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (MayHaveArray(impl)) buffer.lease = std::max(buffer.lease, Lease::kAlias);
  if (buffer.lease == Lease::kWork || buffer.lease > longest ||
      impl._mutable_data_ptr_no_checks().get_deleter() != deleter_)
    return;
  buffer.lease = Lease::kNone;
  Show(buffer);
}

void Pager::Renew(Buffer& buffer) {
  if (!buffer.fleeting || buffer.trips != 1) return;
  Revoke(buffer, Lease::kStep);
  buffer.exposed = buffer.lease != Lease::kNone;
}

void Pager::Guard(Buffer& buffer, bool guarded) {
  if (buffer.guarded == guarded) return;
  if (guarded) Poll(buffer);
  buffer.guarded = guarded;
  if (!guarded) Poll(buffer);
  if (const c10::Storage storage = Hold(buffer)) Show(buffer);
}

void Pager::Freeze(bool frozen) {
  if (frozen && freezes_ == 0 && homes_ > 0) {
    for (const BufferPtr& buffer : All()) {
      if (buffer->block) Recall(*buffer);
    }
    link_->Finish();
  }
  if (!frozen && freezes_ == 1) {
    for (const BufferPtr& buffer : All()) {
      Poll(*buffer);
      if (buffer->lease != Lease::kNone) Grant(*buffer, Lease::kLife);
    }
  }
  freezes_ = std::max(freezes_ + (frozen ? 1 : -1), 0);
  has_older_graphs_.reset();
}

}  // namespace lowtide::core
