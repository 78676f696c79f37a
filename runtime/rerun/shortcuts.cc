#include "runtime/rerun/shortcuts.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_batch_norm.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>

#include "runtime/rerun/tracked.h"

namespace lowtide::core {
namespace {

// Of the whole op's time, as measured on Hopper cards.
constexpr double kSecondHalfShare = 0.35;
constexpr double kWideningShare = 0.8;

// Below this, a kernel's time is mostly its launch.
constexpr int64_t kLeastWidened = 1 << 20;

const OpTraits& Traits(const char* name) {
  return *new OpTraits(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""));
}

// PyTorch's batch norm ends by calling the kernel of batch_norm_elemt, but nothing promises that.
bool HalvesAgree(c10::Device device) {
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  constexpr double kEpsilon = 1e-5;
  const at::Tensor noise = at::arange(2048, at::TensorOptions(device).dtype(at::kFloat)).tan();
  const at::Tensor weight = noise.narrow(0, 1, 8);
  const at::Tensor bias = noise.narrow(0, 9, 8);
  for (const auto layout : {c10::MemoryFormat::Contiguous, c10::MemoryFormat::ChannelsLast}) {
    const at::Tensor input = noise.view({4, 8, 8, 8}).contiguous(layout);
    const auto [whole, mean, inverse_std] =
        at::native_batch_norm(input, weight, bias, {}, {}, /*training=*/true, 0, kEpsilon);
    if (!whole.equal(at::batch_norm_elemt(input, weight, bias, mean, inverse_std, kEpsilon))) {
      return false;
    }
  }
  return true;
}

// Autocast casts an activation anew for each layer that reads it, such as the three projections of
// attention, and autograd saves every one. The later ones are copies of the first.
std::shared_ptr<Recipe> RepeatOfCast(const Recipe& cast, const at::Tensor& made,
                                     const TrackedPtr& value) {
  if (cast.inputs.size() != 1) return nullptr;
  Tracked& source = *cast.inputs[0];
  TrackedPtr earlier = source.cast.lock();
  if (!earlier || earlier->saves.empty() || !earlier->recipe || !earlier->recipe->Equals(cast)) {
    source.cast = value;
    return nullptr;
  }
  static const OpTraits& clone = Traits("aten::clone");
  const std::array<c10::IValue, 2> arguments = {made, c10::IValue()};
  std::shared_ptr<Recipe> recipe =
      Recipe::Record(clone, arguments, made.device(), [&](const at::Tensor&) { return earlier; });
  if (recipe) recipe->shortcut = Recipe::Shortcut{.time_share = 0, .repeats = true};
  return recipe;
}

// Widening is exact, so any kernel will do. That of `to` reads one element at a time.
std::shared_ptr<Recipe> Widening(const Call& call, c10::ArrayRef<c10::IValue> arguments,
                                 Recipe::Find find) {
  const at::Tensor& narrow = arguments[0].toTensor();
  const at::Tensor& wide = call.results()[0].toTensor();
  if (!narrow.is_floating_point() || narrow.itemsize() != 2 || wide.scalar_type() != at::kFloat ||
      narrow.device() != wide.device() || narrow.strides() != wide.strides() ||
      narrow.numel() < kLeastWidened) {
    return nullptr;
  }
  const auto widen = [](const at::Tensor& from) {
    at::Tensor to = at::empty_like(from, at::kFloat);
    at::_foreach_copy_({to}, {from});
    return to;
  };
  std::shared_ptr<Recipe> recipe = Recipe::Record(call.op, arguments, wide.device(), find);
  if (recipe) recipe->shortcut = Recipe::Shortcut{.time_share = kWideningShare, .run = widen};
  return recipe;
}

// Batch norm goes over its input twice: for the statistics, which autograd saves, and to apply
// them.
std::shared_ptr<Recipe> SecondHalfOfBatchNorm(c10::ArrayRef<c10::IValue> arguments,
                                              c10::ArrayRef<c10::IValue> results,
                                              Recipe::Find find) {
  enum : uint8_t { kInput, kWeight, kBias, kTraining = 5, kEpsilon = 7 };
  const c10::Device device = arguments[kInput].toTensor().device();
  if (!arguments[kTraining].toBool()) return nullptr;
  static const bool agree = HalvesAgree(device);
  if (!agree) return nullptr;
  static const OpTraits& apply = Traits("aten::batch_norm_elemt");
  const std::array<c10::IValue, 6> applied = {arguments[kInput], arguments[kWeight],
                                              arguments[kBias],  results[1],
                                              results[2],        arguments[kEpsilon]};
  std::shared_ptr<Recipe> recipe = Recipe::Record(apply, applied, device, find);
  if (recipe) recipe->shortcut = Recipe::Shortcut{.time_share = kSecondHalfShare};
  return recipe;
}

}  // namespace

std::shared_ptr<Recipe> FindShortcut(const Call& call, c10::ArrayRef<c10::IValue> arguments,
                                     const Recipe& whole, const TrackedPtr& value,
                                     Recipe::Find find) {
  const at::Tensor& made = call.results()[0].toTensor();
  if (call.op.casts) {
    if (std::shared_ptr<Recipe> repeat = RepeatOfCast(whole, made, value)) return repeat;
  }
  if (!made.is_cuda()) return nullptr;
  return call.op.casts ? Widening(call, arguments, find)
                       : SecondHalfOfBatchNorm(arguments, call.results(), find);
}

}  // namespace lowtide::core
