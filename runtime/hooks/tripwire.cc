// Later releases of PyTorch call a storage's "materializer" before they hand out its address. In
// earlier ones, only a storage that is marked copy-on-write does anything then:
//
//   - If it has the only reference to its bytes, it just loses the mark.
//   - If there is a second one, it asks its allocator for a copy. That call is the alarm, and is
//     answered with the very address that the storage had.

#include "runtime/hooks/tripwire.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <torch/version.h>

#include <mutex>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"

#if __has_include(<c10/core/StorageMaterializer.h>)
#define LOWTIDE_HAS_MATERIALIZER
#else
#include <c10/core/impl/COWDeleter.h>

#include "runtime/hooks/private_member.h"
#endif

namespace lowtide::core {
namespace {

// The wires that have alarms.
template <typename Entry>
struct Registry {
  static Registry& Get() {
    static auto& registry = *new Registry;  // Tensors are still freed while the process exits.
    return registry;
  }

  void Add(c10::StorageImpl& storage, Entry entry) {
    const std::scoped_lock lock(mutex);
    entries.insert_or_assign(&storage, entry);
  }

  std::optional<Entry> Take(c10::StorageImpl& storage) {
    const std::scoped_lock lock(mutex);
    auto node = entries.extract(&storage);
    return node ? std::optional(node.mapped()) : std::nullopt;
  }

  std::mutex mutex;
  absl::flat_hash_map<c10::StorageImpl*, Entry> entries;
};

}  // namespace

#ifdef LOWTIDE_HAS_MATERIALIZER

void SetWire(c10::StorageImpl& storage, Alarm* alarm) {
  if (alarm == nullptr) return storage.set_materializer([](c10::StorageImpl* /*storage*/) {});
  Registry<Alarm*>::Get().Add(storage, alarm);
  storage.set_materializer([](c10::StorageImpl* tripped) {
    tripped->clear_materializer();
    if (const auto found = Registry<Alarm*>::Get().Take(*tripped)) (*found)->Ring(*tripped);
  });
}

bool HasWire(c10::StorageImpl& storage) { return storage.has_materializer(); }

void ClearWire(c10::StorageImpl& storage, bool had_alarm) {
  if (had_alarm) Registry<Alarm*>::Get().Take(storage);
  storage.clear_materializer();
}

#else

LOWTIDE_PRIVATE_MEMBER(References, c10::impl::cow::COWDeleterContext, refcount_);

namespace {

using c10::impl::cow::COWDeleterContext;

struct Wire {
  Alarm* alarm = nullptr;
  COWDeleterContext* mark = nullptr;
  c10::Allocator* allocator = nullptr;
  c10::DeleterFnPtr deleter = nullptr;
};

bool Carries(c10::StorageImpl& storage, const Wire& wire) {
  return storage._mutable_data_ptr_no_checks().get_context() == wire.mark;
}

// The allocator of a storage whose wire has an alarm.
class Bell final : public c10::Allocator {
 public:
  static Bell& For(c10::DeviceType type) {
    static auto& cpu = *new Bell(c10::kCPU);
    static auto& cuda = *new Bell(c10::kCUDA);
    return type == c10::kCPU ? cpu : cuda;
  }

  c10::DataPtr allocate(size_t bytes) override {
    // Its last caller is done with it by now.
    thread_local COWDeleterContext* spent = nullptr;
    if (spent != nullptr) {
      auto last = std::exchange(spent, nullptr)->decrement_refcount();
      std::ignore = std::get<COWDeleterContext::LastReference>(last).release();
    }
    c10::StorageImpl* storage = FindTripped(bytes);
    if (storage == nullptr) return c10::GetAllocator(type_)->allocate(bytes);  // For `resize_`.

    const Wire wire = *Registry<Wire>::Get().Take(*storage);
    c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
    void* const address = data.get();
    const c10::Device device = data.device();
    data.release_context();
    storage->set_data_ptr_noswap({address, address, wire.deleter, device});
    storage->set_allocator(wire.allocator);
    wire.alarm->Ring(*storage);
    spent = wire.mark;
    // PyTorch puts this in the place of what the storage has, without freeing that.
    return {address, address, wire.deleter, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (to != from) c10::GetAllocator(type_)->copy_data(to, from, bytes);
  }

 private:
  explicit Bell(c10::DeviceType type) : type_(type) {}

  // PyTorch has given up the storage's own reference just before it asks.
  static c10::StorageImpl* FindTripped(size_t bytes) {
    auto& registry = Registry<Wire>::Get();
    const std::scoped_lock lock(registry.mutex);
    for (const auto& [storage, wire] : registry.entries) {
      if (References(*wire.mark) == 1 && Carries(*storage, wire) && storage->nbytes() == bytes) {
        return storage;
      }
    }
    return nullptr;
  }

  c10::DeviceType type_;
};

}  // namespace

void SetWire(c10::StorageImpl& storage, Alarm* alarm) {
  c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  const c10::DeleterFnPtr deleter = data.get_deleter();
  auto* mark = new COWDeleterContext(data.move_context());
  if (alarm != nullptr) {
    mark->increment_refcount();
    Registry<Wire>::Get().Add(storage, {alarm, mark, storage.allocator(), deleter});
    storage.set_allocator(&Bell::For(data.device().type()));
  }
  storage.set_data_ptr_noswap({data.get(), mark, c10::impl::cow::cow_deleter, data.device()});
}

bool HasWire(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks().get_deleter() == c10::impl::cow::cow_deleter;
}

void ClearWire(c10::StorageImpl& storage, bool had_alarm) {
  bool marked = HasWire(storage);
  if (const auto wire = had_alarm ? Registry<Wire>::Get().Take(storage) : std::nullopt) {
    marked = Carries(storage, *wire);
    storage.set_allocator(wire->allocator);
    wire->mark->decrement_refcount();
  }
  if (!marked) return;
  // As materializing does, which refuses to run in a parallel loop.
  c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  auto* mark = static_cast<COWDeleterContext*>(data.get_context());
  if (References(*mark) > 1) return;  // It has been cloned lazily.
  auto last = static_cast<COWDeleterContext*>(data.release_context())->decrement_refcount();
  auto& own = std::get<COWDeleterContext::LastReference>(last);
  const c10::DeleterFnPtr deleter = own.get_deleter();
  storage.set_data_ptr_noswap({data.get(), own.release(), deleter, data.device()});
}

#endif

absl::Status CheckTripwire() {
  struct Counter final : Alarm {
    void Ring(c10::StorageImpl& /*storage*/) override { ++rings; }
    int rings = 0;
  } counter;
  const c10::Storage storage(c10::Storage::use_byte_size_t(), 1, c10::GetDefaultCPUAllocator());
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const void* const address = impl.data();
  bool works = true;
  for (Alarm* alarm : {static_cast<Alarm*>(&counter), static_cast<Alarm*>(nullptr)}) {
    SetWire(impl, alarm);
    works = works && impl.data() == address && HasWire(impl);
    works = impl.mutable_data() == address && works && !HasWire(impl);
  }
  if (works && counter.rings == 1) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "Lowtide cannot tell when a raw pointer is taken in torch " TORCH_VERSION
      ". Update Lowtide, or use a torch that docs/install.md lists.");
}

}  // namespace lowtide::core
