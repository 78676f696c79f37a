// A CUDA allocator that passes every call on to another.
//
// The interface grows with each release of PyTorch. So each function's type is deduced from its
// name, and a name that this release lacks is skipped.

#ifndef LOWTIDE_RUNTIME_MEMORY_CUDA_FORWARDER_H_
#define LOWTIDE_RUNTIME_MEMORY_CUDA_FORWARDER_H_

#include <c10/cuda/CUDACachingAllocator.h>

#include <utility>

namespace lowtide::core::forwarding {

using c10::cuda::CUDACachingAllocator::CUDAAllocator;

struct Root : CUDAAllocator {
  bool isEnabled() const override { return inner->isEnabled(); }
  c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner->copy_data(to, from, bytes);
  }

  CUDAAllocator* inner = c10::cuda::CUDACachingAllocator::get();
};

// clang-format off
#define LOWTIDE_EACH_FUNCTION(DO)                                                                 \
  DO(allocateWithAddress) DO(annotateMemory) DO(attachAllocatorTraceTracker)                      \
  DO(attachOomRejectionObserver) DO(attachOutOfMemoryObserver) DO(cacheInfo)                      \
  DO(checkPoolLiveAllocations) DO(createOrIncrefPool) DO(emptyCache) DO(enable)                   \
  DO(enablePeerAccess) DO(getBaseAllocation) DO(getCheckpointState) DO(getContextForPointer)      \
  DO(getDeviceStats) DO(getExpandableSegmentSizes) DO(getIpcDevPtr) DO(getMemoryFraction)         \
  DO(getMemoryInfo) DO(getPoolUseCount) DO(getUserMetadata) DO(init) DO(initialized)              \
  DO(isCaptureContext) DO(isHistoryEnabled) DO(markCaptureBegin) DO(markCaptureEnd)               \
  DO(memcpyAsync) DO(name) DO(popCompileContext) DO(pushCompileContext)                           \
  DO(raw_alloc_with_stream) DO(recordAnnotation) DO(recordHistory) DO(releasePool)                \
  DO(resetPeakStats) DO(restoreExpandableSegment)                                                 \
  DO(setCheckpointPoolState) DO(setMemoryFraction) DO(setNoSplit) DO(setUseOnOOM)                 \
  DO(setUserMetadata) DO(shareIpcHandle) DO(snapshot) DO(supportsUserMetadata)
// clang-format on

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a member's name.
#define LOWTIDE_DEFINE_LAYER(function)                                              \
  template <typename Base, typename Type>                                           \
  struct Override_##function;                                                       \
  template <typename Base, typename Result, typename Owner, typename... Parameters> \
  struct Override_##function<Base, Result (Owner::*)(Parameters...)> : Base {       \
    Result function(Parameters... parameters) override {                            \
      return this->inner->function(std::forward<Parameters>(parameters)...);        \
    }                                                                               \
  };                                                                                \
  template <typename Base>                                                          \
  struct Layer_##function : Base {};                                                \
  template <typename Base>                                                          \
    requires requires { &Base::function; }                                          \
  struct Layer_##function<Base> : Override_##function<Base, decltype(&Base::function)> {};
// NOLINTEND(bugprone-macro-parentheses)
LOWTIDE_EACH_FUNCTION(LOWTIDE_DEFINE_LAYER)

template <typename Base, template <typename> typename... Layers>
struct Stack : Base {};
template <typename Base, template <typename> typename First, template <typename> typename... Rest>
struct Stack<Base, First, Rest...> : Stack<First<Base>, Rest...> {};

#define LOWTIDE_NAME_LAYER(function) , Layer_##function
// The other functions are left to the class that derives from this.
using Forwarder = Stack<Root LOWTIDE_EACH_FUNCTION(LOWTIDE_NAME_LAYER)>;

#undef LOWTIDE_NAME_LAYER
#undef LOWTIDE_DEFINE_LAYER
#undef LOWTIDE_EACH_FUNCTION

}  // namespace lowtide::core::forwarding

#endif  // LOWTIDE_RUNTIME_MEMORY_CUDA_FORWARDER_H_
