// The typed ways into Kernel.

#include <ATen/Operators.h>

#include <array>
#include <functional>
#include <optional>
#include <type_traits>

#include "runtime/hooks/kernel.h"
#include "runtime/hooks/private_member.h"

namespace lowtide::core {

LOWTIDE_PRIVATE_MEMBER(BoxedEntry, c10::KernelFunction, boxed_kernel_func_);
LOWTIDE_PRIVATE_MEMBER(PlainEntry, c10::KernelFunction, unboxed_kernel_func_);
LOWTIDE_PRIVATE_MEMBER(SymbolicEntry, c10::KernelFunction, sym_unboxed_kernel_func_);

namespace {

template <typename Argument>
void Note(UnboxedCall& call, const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    if (!argument.defined()) return;
    call.tensors = {call.tensors.data(), call.tensors.size() + 1};
    call.tensors.back() = &argument;
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    if (argument) Note(call, *argument);
  } else if constexpr (std::is_same_v<Argument, std::optional<c10::Device>>) {
    call.device = argument;
  } else if constexpr (std::ranges::range<Argument>) {
    static_assert(!std::is_same_v<std::ranges::range_value_t<Argument>, at::Tensor>);
  }
}

template <typename Op, typename Schema = typename Op::schema>
struct Entry;

template <typename Op, typename Result, typename... Arguments>
struct Entry<Op, Result(Arguments...)> {
  static Result Enter(c10::OperatorKernel* functor, c10::DispatchKeySet keys,
                      Arguments... arguments) {
    const Kernel& kernel = *static_cast<Kernel*>(functor);
    const OpTraits& op = kernel.traits();
    const auto run = [&]() -> Result {
      if (!op.selects_backend) return Op::redispatch(keys & kBelowInterception, arguments...);
      return op.selects_backend->template call<Result, Arguments...>(op.handle, keys, arguments...);
    };
    Interceptor* const listener = kernel.Listener();
    if (listener == nullptr) return run();

    std::array<const at::Tensor*, sizeof...(Arguments)> room{};
    UnboxedCall call{op, {room.data(), 0}};
    (Note(call, arguments), ...);
    using Reference = std::reference_wrapper<std::remove_reference_t<Result>>;
    std::optional<std::conditional_t<std::is_reference_v<Result>, Reference, Result>> result;
    if (const Unintercepted unseen; listener->Skim(call, [&] { result.emplace(run()); })) {
      return *std::move(result);  // NOLINT(bugprone-unchecked-optional-access): it has run.
    }
    return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(*boxed, op.handle, keys,
                                                                     arguments...);
  }

  static void AddTo(const c10::OperatorName& name, c10::KernelFunction& kernel) {
    if (name.name != Op::name || name.overload_name != Op::overload_name) return;
    boxed = new c10::BoxedKernel(BoxedEntry(kernel));  // Never destroyed, like the operator.
    constexpr bool kSymbolic = (c10::has_symint<Arguments>::value || ...);
    (kSymbolic ? SymbolicEntry(kernel) : PlainEntry(kernel)) = reinterpret_cast<void*>(&Enter);
  }

  static inline const c10::BoxedKernel* boxed = nullptr;
};

template <typename... Ops>
void AddEntries(const c10::OperatorName& name, c10::KernelFunction& kernel) {
  (Entry<Ops>::AddTo(name, kernel), ...);
}

}  // namespace

// None of these may draw random numbers, take a list of tensors, or convolve.
void AddUnboxedEntry(const c10::OperatorName& name, c10::KernelFunction& kernel) {
  using namespace at::_ops;  // NOLINT(google-build-using-namespace): all its names are operators.
  AddEntries<_local_scalar_dense, _softmax, _softmax_backward_data, _to_copy, add_Tensor,
             add__Tensor, addmm, bmm, at::_ops::clone, constant_pad_nd, copy_, div_Scalar,
             div_Tensor, empty_like, empty_memory_format, empty_strided, fill__Scalar, gelu,
             gelu_backward, mean_dim, mm, mul_Scalar, mul_Tensor, native_dropout_backward,
             native_layer_norm, native_layer_norm_backward, neg, pow_Tensor_Scalar, relu, relu_,
             resize_, result_type_Scalar, roll, rsqrt, scalar_tensor, select_backward, silu,
             silu_backward, slice_backward, sub_Tensor, sum_dim_IntList, threshold_backward,
             where_self, zero_, zeros>(name, kernel);
}

}  // namespace lowtide::core
