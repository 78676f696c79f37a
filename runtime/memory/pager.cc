// Pager: buffers, and their moves between the device and the host. Raw pointers are in
// pager_leases.cc, and moves within the device in pager_compaction.cc.

#include "runtime/memory/pager.h"

#include <algorithm>
#include <array>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

bool HasBlock(Place place) { return place != Place::kHome && place != Place::kGone; }
bool HasHome(Place place) { return place != Place::kDevice && place != Place::kGone; }

}  // namespace

// A deleter is a bare function, so each pager has one of its own.
template <size_t kSlot>
void Pager::Delete(void* address) {
  pagers_[kSlot].load(std::memory_order_acquire)->OnFree(address);
}

Pager::Pager(c10::Device device, Allocator& allocator, Lock& lock)
    : device_(device),
      backend_(Backend::For(device)),
      allocator_(allocator),
      lock_(lock),
      heap_(backend_),
      link_(backend_.MakeLink()) {
  constexpr auto kDeleters = []<size_t... kSlots>(std::index_sequence<kSlots...>) {
    return std::array{&Delete<kSlots>...};
  }(std::make_index_sequence<kMostDevices>());
  const size_t slot = device.is_cpu() ? 0 : 1 + static_cast<size_t>(device.index());
  deleter_ = kDeleters.at(slot);
  pagers_[slot] = this;
}

// --- Arrivals and ends ---

c10::DataPtr Pager::Spill(int64_t bytes) {
  void* const home = frozen() ? nullptr : heap_.Take(bytes);
  if (home == nullptr) return {};
  const c10::Stream stream = CurrentStream(device_);
  const std::scoped_lock lock(inbox_mutex_);
  for (const c10::Stream other : streams_) Order(other, stream);  // It may have had this home.
  spilled_.push_back({home, bytes, stream});
  has_mail_ = true;
  return Token(home);
}

bool Pager::FreeSpilled(void* address) {
  const bool spilled = heap_.Contains(address);
  if (spilled) OnFree(address);
  return spilled;
}

// A destructor should not wait. Whoever has the lock drains the inbox.
void Pager::OnFree(void* address) {
  if (abandoned_) return;
  {
    const std::scoped_lock lock(inbox_mutex_);
    freed_.push_back(address);
    has_mail_ = true;
  }
  if (const std::unique_lock lock(lock_, std::try_to_lock); lock) Drain();
}

void Pager::Drain() {
  while (has_mail_) {
    std::optional<Spilled> spilled;
    void* freed = nullptr;
    {
      const std::scoped_lock lock(inbox_mutex_);
      if (!spilled_.empty()) {
        spilled = spilled_.back();
        spilled_.pop_back();
      } else {
        freed = freed_.back();
        freed_.pop_back();
      }
      has_mail_ = !spilled_.empty() || !freed_.empty();
    }
    if (spilled) {
      const auto buffer = std::make_shared<Buffer>();
      buffer->bytes = spilled->bytes;
      buffer->counted_bytes = backend_.RoundedBytes(spilled->bytes);
      buffer->shown = spilled->home;
      Use(*buffer, spilled->stream);
      Move(*buffer, Place::kHome, {}, spilled->home);
      traffic_.spilled_bytes += spilled->bytes;
    } else {
      Destroy(*BufferPtr(by_address_.at(freed)));
    }
  }
}

void Pager::Destroy(Buffer& buffer) {
  try {
    if (buffer.guarded) guardian_->Rescue(buffer);
    Move(buffer, Place::kGone);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device's next call says so.
  }
}

BufferPtr Pager::Find(const c10::Storage& storage) {
  c10::StorageImpl* const impl = storage.unsafeGetStorageImpl();
  const c10::DataPtr& data = impl->_mutable_data_ptr_no_checks();
  if (backend_.IsBlock(data)) return nullptr;  // Sooner told than by the table.
  const auto found = by_address_.find(data.get());
  if (found == by_address_.end()) return nullptr;
  const std::optional<WeakStorage>& owner = found->second->storage;
  return owner && owner->_unsafe_get_target() == impl ? found->second : nullptr;
}

BufferPtr Pager::Adopt(const c10::Storage& storage, Origin origin) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  c10::DataPtr& data = impl._mutable_data_ptr_no_checks();
  BufferPtr buffer;
  if (visited_.contains(&impl)) return nullptr;
  if (data.get_deleter() == deleter_) {
    Drain();
    buffer = by_address_.at(data.get());
    if (buffer->storage) return nullptr;  // It has passed from one storage to another.
  } else if (backend_.IsBlock(data) && data.get() == data.get_context() && impl.nbytes() > 0) {
    buffer = std::make_shared<Buffer>();
    buffer->bytes = static_cast<int64_t>(impl.nbytes());
    buffer->counted_bytes = backend_.RoundedBytes(buffer->bytes);
    buffer->shown = data.get();
    Use(*buffer, CurrentStream(device_));
    Move(*buffer, Place::kDevice, std::move(data));
    impl.set_data_ptr_noswap(Token(buffer->shown));
  } else {
    return nullptr;
  }
  buffer->storage = storage.getWeakStorageImpl();
  buffer->exposed = origin >= Origin::kWeight;
  for (const c10::Stream stream : visitors_streams_) {
    if (buffer->exposed) Use(*buffer, stream);
  }
  buffer->fleeting = origin == Origin::kForward;
  if (buffer->fleeting && buffer->home != nullptr) fleeting_home_bytes_ += buffer->bytes;
  buffer->lease = FirstLease(storage, origin);
  if (impl.resizable()) impl.set_allocator(backend_.allocator());
  Show(*buffer);
  return buffer;
}

BufferPtr Pager::Adopt(const at::TensorBase& tensor, Origin origin) {
  BufferPtr buffer = Adopt(tensor.storage(), origin);
  if (!buffer) return nullptr;
  buffer->dtype = tensor.scalar_type();
  buffer->sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  return buffer;
}

c10::Storage Pager::Clone(Buffer& buffer) {
  Borrow(buffer);
  const absl::Cleanup give_back = [&] { GiveBack(buffer, /*wrote=*/false); };
  c10::Storage clone(c10::Storage::use_byte_size_t(), buffer.bytes,
                     allocator_.Allocate(buffer.bytes, Shortage::kSpill), backend_.allocator(),
                     /*resizable=*/true);
  const c10::Stream stream = CurrentStream(device_);
  for (const c10::Stream other : buffer.streams) Order(other, stream);
  Present(buffer, stream, /*writes=*/false, /*wanted=*/false);
  backend_.Copy(clone.mutable_data(), buffer.block ? buffer.block.get() : buffer.home,
                buffer.bytes);
  Adopt(clone, Origin::kFresh);
  return clone;
}

// --- Moves ---

// Null if the storage is dying, or has other memory by now.
c10::Storage Pager::Hold(const Buffer& buffer) {
  if (!buffer.storage || buffer.place == Place::kGone) return {};
  c10::Storage storage(buffer.storage->lock());
  if (!storage) return {};
  const void* address = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  return address == buffer.shown ? storage : c10::Storage();
}

// Makes every change of place. The caller keeps the storage alive, unless it is gone.
void Pager::Move(Buffer& buffer, Place place, c10::DataPtr block, void* home) {
  const BufferPtr alive = buffer.shared_from_this();
  const bool loses = (buffer.block && !HasBlock(place)) || (buffer.home && !HasHome(place));
  if (loses) {
    for (const c10::Stream stream : buffer.streams) link_->Await(buffer.copy, stream);
    buffer.arriving = false;
  }
  if (!buffer.block && buffer.home != nullptr) away_bytes_ -= buffer.counted_bytes;
  if (block) {
    by_address_[block.get()] = alive;
    buffer.block = std::move(block);
    buffer.position = residents_.insert(residents_.end(), &buffer);
    buffer.last_use = clock_;
  }
  if (home != nullptr) {
    by_address_[buffer.home = home] = alive;
    ++homes_;
    if (buffer.fleeting) fleeting_home_bytes_ += buffer.bytes;
  }
  buffer.moved |= place == Place::kHome;
  buffer.place = place;
  if (place == Place::kHome) away_bytes_ += buffer.counted_bytes;
  if (place == Place::kGone) {
    buffer.wire = Buffer::Wire::kOff;
  } else if (buffer.storage) {
    Show(buffer);
  }
  if (buffer.block && !HasBlock(place)) FreeBlock(buffer);
  if (buffer.home != nullptr && !HasHome(place)) FreeHome(buffer);
}

void Pager::FreeBlock(Buffer& buffer) {
  // The program has seen to the streams of a block that it frees itself.
  if (buffer.moved && buffer.streams.size() > 1) {
    for (const c10::Stream stream : buffer.streams) backend_.RecordStream(buffer.block, stream);
  }
  by_address_.erase(buffer.block.get());
  residents_.erase(*std::exchange(buffer.position, std::nullopt));
  buffer.block = {};
}

void Pager::FreeHome(Buffer& buffer) {
  // The next copy into it follows only the streams of its own buffer.
  if (streams_.size() > 1) link_->Follow(Way::kOut, buffer.streams);
  by_address_.erase(buffer.home);
  heap_.Give(std::exchange(buffer.home, nullptr), buffer.bytes);
  --homes_;
  if (buffer.fleeting) fleeting_home_bytes_ -= buffer.bytes;
}

// Gives the storage the pointer and the wire that the buffer's state calls for.
void Pager::Show(Buffer& buffer) {
  using Wire = Buffer::Wire;
  const bool borrowed = buffer.borrowers > 0;
  const bool at_home = buffer.place == Place::kHome || (buffer.place == Place::kBoth && !borrowed);
  void* const address = at_home ? buffer.home : buffer.block.get();
  Wire wire = buffer.guarded ? Wire::kAlarmed : Wire::kSilent;
  if (borrowed || buffer.lease != Lease::kNone) wire = Wire::kOff;
  if (address == buffer.shown && wire == buffer.wire) return;

  c10::StorageImpl& storage = *buffer.storage->_unsafe_get_target();
  if (buffer.wire != Wire::kOff) ClearWire(storage, buffer.wire == Wire::kAlarmed);
  if (std::exchange(buffer.shown, address) != address) {
    storage._mutable_data_ptr_no_checks().release_context();
    storage.set_data_ptr_noswap(Token(address));
  }
  if (wire != Wire::kOff) SetWire(storage, wire == Wire::kAlarmed ? this : nullptr);
  buffer.wire = wire;
}

void Pager::Use(Buffer& buffer, c10::Stream stream) {
  if (std::ranges::find(buffer.streams, stream) != buffer.streams.end()) return;
  buffer.streams.push_back(stream);
  if (std::ranges::find(streams_, stream) != streams_.end()) return;
  link_->Follow(Way::kOut, streams_);  // For the homes that were freed while there was only one.
  const std::scoped_lock lock(inbox_mutex_);
  streams_.push_back(stream);
}

void Pager::Touch(Buffer& buffer) {
  buffer.last_use = ++clock_;
  if (buffer.position) residents_.splice(residents_.end(), residents_, *buffer.position);
}

bool Pager::Movable(Buffer& buffer) {
  Poll(buffer);
  return buffer.storage && buffer.place != Place::kGone && buffer.borrowers == 0 &&
         buffer.lease == Lease::kNone && !frozen();
}

bool Pager::Offload(Buffer& buffer) {
  const c10::Storage storage = Hold(buffer);
  if (!storage || !Movable(buffer)) return false;
  if (buffer.home != nullptr) return true;
  const bool refused_before = heap_.refused();
  void* home = heap_.Take(buffer.bytes);
  if (home == nullptr && !refused_before && CompactHost()) home = heap_.Take(buffer.bytes);
  if (home == nullptr) return false;
  const ScopedRange range(backend_, "lowtide swap out");
  link_->Follow(Way::kOut, buffer.streams);
  buffer.copy = link_->Copy(Way::kOut, home, buffer.block.get(), buffer.bytes);
  traffic_.out_bytes += buffer.counted_bytes;
  Move(buffer, Place::kLeaving, {}, home);
  return true;
}

bool Pager::Evict(Buffer& buffer) {
  const c10::Storage storage = Hold(buffer);
  if (!storage || !Movable(buffer) || !buffer.block || buffer.home == nullptr) return false;
  Use(buffer, CurrentStream(device_));
  Move(buffer, Place::kHome);
  return true;
}

bool Pager::Prefetch(Buffer& buffer) {
  const c10::Storage storage = Hold(buffer);
  if (!storage || !Movable(buffer)) return false;
  if (buffer.place == Place::kHome) Fetch(buffer);
  Touch(buffer);
  return static_cast<bool>(buffer.block);
}

void Pager::Fetch(Buffer& buffer) {
  c10::DataPtr block = allocator_.Allocate(buffer.bytes, Shortage::kRefuse);
  if (!block) return;
  const ScopedRange range(backend_, "lowtide swap in");
  // Kernels that are queued may still be using the block, or writing to the home.
  Use(buffer, CurrentStream(device_));
  link_->Follow(Way::kIn, buffer.streams);
  buffer.copy = link_->Copy(Way::kIn, block.get(), buffer.home, buffer.bytes);
  buffer.arriving = true;
  traffic_.in_bytes += buffer.counted_bytes;
  Poll(buffer);
  Move(buffer, Place::kBoth, std::move(block));
  if (buffer.borrowers == 0 && buffer.lease != Lease::kNone) Move(buffer, Place::kHome);
}

bool Pager::Recall(Buffer& buffer) {
  if (buffer.place == Place::kDevice) return true;
  const c10::Storage storage = Hold(buffer);
  if (!Prefetch(buffer)) return false;
  Use(buffer, CurrentStream(device_));
  Move(buffer, Place::kDevice);
  return true;
}

// --- Ops ---

void Pager::Borrow(Buffer& buffer) {
  Poll(buffer);
  const std::thread::id thread = std::this_thread::get_id();
  const bool alone = buffer.borrowers++ == 0 || buffer.borrower == thread;
  buffer.borrower = alone ? thread : std::thread::id();
  Touch(buffer);
  if (Hold(buffer)) Show(buffer);
}

void Pager::Present(Buffer& buffer, c10::Stream stream, bool writes, bool wanted) {
  if (frozen()) return;
  Use(buffer, stream);
  if (buffer.place == Place::kDevice) return link_->Await(buffer.copy, stream);
  if (buffer.place == Place::kHome && wanted && buffer.borrowers == 1) Fetch(buffer);
  if (buffer.place != Place::kLeaving) link_->Await(buffer.copy, stream);
  buffer.arriving = false;
  const bool gives_up_home = buffer.place == Place::kBoth
                                 ? (writes || buffer.fleeting) && buffer.lease == Lease::kNone
                                 : writes && buffer.place == Place::kLeaving;
  if (gives_up_home && Hold(buffer)) Move(buffer, Place::kDevice);
}

void Pager::GiveBack(Buffer& buffer, bool wrote) {
  // The block of a buffer that is leased at home was only for this op.
  const bool visited = buffer.place == Place::kBoth && buffer.lease != Lease::kNone;
  if (visited && wrote) {
    link_->Follow(Way::kOut, buffer.streams);
    buffer.copy = link_->Copy(Way::kOut, buffer.home, buffer.block.get(), buffer.bytes);
    traffic_.out_bytes += buffer.counted_bytes;
  }
  if (--buffer.borrowers > 0) return;
  const c10::Storage storage = Hold(buffer);
  if (storage && visited) Move(buffer, Place::kHome);
  if (storage) Show(buffer);
}

void Pager::Visit(const c10::StorageImpl* storage, c10::Stream stream) {
  visited_.insert(storage);
  if (!frozen() && std::ranges::count(visitors_streams_, stream) == 0) {
    visitors_streams_.push_back(stream);
  }
}

void Pager::EndVisit(const c10::StorageImpl* storage) { visited_.erase(visited_.find(storage)); }

void Pager::RecordStream(const void* address, c10::Stream stream) {
  const auto found = by_address_.find(address);
  if (found == by_address_.end()) return;
  Buffer& buffer = *found->second;
  if (!frozen()) Use(buffer, stream);
  if (buffer.block) backend_.RecordStream(buffer.block, stream);
}

// --- Steps ---

std::vector<BufferPtr> Pager::All() const {
  std::vector<BufferPtr> buffers;
  for (const auto& [address, buffer] : by_address_) {
    if (address == (buffer->block ? buffer->block.get() : buffer->home)) buffers.push_back(buffer);
  }
  return buffers;
}

void Pager::EndStep() {
  for (const BufferPtr& buffer : All()) {
    Revoke(*buffer, Lease::kStep);
    if (buffer->lease == Lease::kWork) buffer->lease = Lease::kStep;
    buffer->fleeting = false;
  }
  fleeting_home_bytes_ = 0;
  TrimHeap(/*at_once=*/false);
}

void Pager::TrimHeap(bool at_once) {
  if (frozen()) return;
  if (const auto idle = heap_.TakeIdleSlabs(at_once); !idle.empty()) link_->Finish();
}

void Pager::ReleaseResidents() {
  for (const BufferPtr& buffer : All()) {
    const c10::Storage storage = Hold(*buffer);
    if (!storage || buffer->place != Place::kDevice || buffer->guarded || buffer->borrowers > 0 ||
        buffer->lease == Lease::kWork) {
      continue;
    }
    c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
    if (std::exchange(buffer->wire, Buffer::Wire::kOff) != Buffer::Wire::kOff) {
      ClearWire(impl, /*had_alarm=*/false);
    }
    if (impl._mutable_data_ptr_no_checks().get_deleter() != deleter_) continue;
    for (const c10::Stream stream : buffer->streams) {
      if (buffer->moved) backend_.RecordStream(buffer->block, stream);
    }
    by_address_.erase(buffer->shown);
    residents_.erase(*std::exchange(buffer->position, std::nullopt));
    impl._mutable_data_ptr_no_checks().release_context();
    impl.set_data_ptr_noswap(std::exchange(buffer->block, {}));
    Move(*buffer, Place::kGone);
  }
}

void Pager::BeforeFork() {
  heap_.BeforeFork();
  inbox_mutex_.lock();
}

void Pager::AfterFork(bool in_child) {
  abandoned_ |= in_child && !device_.is_cpu();
  inbox_mutex_.unlock();
  heap_.AfterFork();
}

std::unique_ptr<Link> Pager::ExchangeLink(std::unique_ptr<Link> link) {
  link_->Finish();
  for (const BufferPtr& buffer : All()) buffer->copy = {};
  return std::exchange(link_, std::move(link));
}

absl::Status Pager::Check() {
  int64_t away_bytes = 0;
  int64_t blocks = 0;
  int64_t homes = 0;
  for (const BufferPtr& buffer : All()) {
    Poll(*buffer);
    const Place place = buffer->place;
    const bool at_home = place == Place::kHome || (place == Place::kBoth && buffer->borrowers == 0);
    const char* fault = nullptr;
    if (static_cast<bool>(buffer->block) != HasBlock(place)) fault = "block";
    if ((buffer->home != nullptr) != HasHome(place)) fault = "home";
    if (buffer->shown != (at_home ? buffer->home : buffer->block.get())) fault = "address";
    if (buffer->borrowers == 0 && Hold(*buffer)) {
      const bool leased = buffer->lease != Lease::kNone;
      if (leased == (buffer->wire != Buffer::Wire::kOff)) fault = "wire";
      if (leased && buffer->block && buffer->home != nullptr) fault = "lease";
    }
    if (fault != nullptr) {
      return absl::InternalError(absl::StrCat("A buffer in place ", static_cast<int>(place),
                                              " has the wrong ", fault, "."));
    }
    away_bytes += place == Place::kHome ? buffer->counted_bytes : 0;
    blocks += HasBlock(place) ? 1 : 0;
    homes += HasHome(place) ? 1 : 0;
  }
  if (away_bytes != away_bytes_ || blocks != std::ssize(residents_) || homes != homes_) {
    return absl::InternalError("The pager's totals are not those of its buffers.");
  }
  return absl::OkStatus();
}

}  // namespace lowtide::core
