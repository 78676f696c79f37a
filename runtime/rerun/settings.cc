#include "runtime/rerun/settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <ranges>

namespace lowtide::core {
namespace {

using at::Context;
using Backend = at::Float32Backend;
using Op = at::Float32Op;

enum class Use : uint8_t { kAnyKernel, kLibraries, kDefaultDtype };

struct Setting {
  std::optional<c10::DeviceType> device;  // None for all.
  Use use;
  int (*get)();
  void (*set)(int);
  int (*get_own)() = get;  // What to set it back to.
};

Context& Global() { return at::globalContext(); }

template <bool (Context::*kGet)() const, void (Context::*kSet)(bool)>
constexpr Setting Switch(std::optional<c10::DeviceType> device, Use use = Use::kLibraries) {
  return {device, use, [] { return (Global().*kGet)() ? 1 : 0; },
          [](int on) { (Global().*kSet)(on != 0); }};
}

template <at::CuBLASReductionOption (Context::*kGet)() const, void (Context::*kSet)(bool, bool)>
constexpr Setting Reduction() {
  using enum at::CuBLASReductionOption;
  return {c10::kCUDA, Use::kLibraries, [] { return static_cast<int>((Global().*kGet)()); },
          [](int value) {
            const auto option = static_cast<at::CuBLASReductionOption>(value);
            (Global().*kSet)(option == AllowReducedPrecisionWithSplitK,
                             option != DisallowReducedPrecisionDisallowSplitK);
          }};
}

// A precision that is not set follows that of its back end, and else the generic one. To put back
// what it comes to would keep it from following them.
template <typename AnyContext>
at::Float32Precision OwnPrecision(AnyContext& context, Backend backend, Op op) {
  if constexpr (requires { context.rawFloat32Precision(backend, op); }) {
    return context.rawFloat32Precision(backend, op);
  } else {
    const auto clear = [&](Backend owner) {
      const at::Float32Precision precision = context.float32Precision(owner, Op::ALL);
      context.setFloat32Precision(owner, Op::ALL, at::Float32Precision::NONE);
      return precision;
    };
    const at::Float32Precision generic = clear(Backend::GENERIC);
    const at::Float32Precision shared = clear(backend);
    const at::Float32Precision own = context.float32Precision(backend, op);
    context.setFloat32Precision(backend, Op::ALL, shared);
    context.setFloat32Precision(Backend::GENERIC, Op::ALL, generic);
    return own;
  }
}

template <Backend kBackend, Op kOp>
constexpr Setting Precision() {
  return {kBackend == Backend::CUDA ? c10::kCUDA : c10::kCPU, Use::kLibraries,
          [] {  // If nothing sets it, it is the plain one.
            const at::Float32Precision precision = Global().float32Precision(kBackend, kOp);
            return static_cast<int>(std::max(precision, at::Float32Precision::IEEE));
          },
          [](int value) {
            Global().setFloat32Precision(kBackend, kOp, static_cast<at::Float32Precision>(value));
          },
          [] { return static_cast<int>(OwnPrecision(Global(), kBackend, kOp)); }};
}

int FlushesDenormals() {
  volatile float least = std::numeric_limits<float>::min();
  least = least / 2;
  return least == 0 ? 1 : 0;
}

constexpr std::array kSettings = {
    Setting{std::nullopt, Use::kDefaultDtype,
            [] { return static_cast<int>(c10::get_default_dtype_as_scalartype()); },
            [](int type) {
              c10::set_default_dtype(c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(type)));
            }},
    Setting{std::nullopt, Use::kLibraries,
            [] {
              return (Global().deterministicAlgorithms() ? 1 : 0) +
                     (Global().deterministicAlgorithmsWarnOnly() ? 2 : 0);
            },
            [](int bits) { Global().setDeterministicAlgorithms(bits % 2 != 0, bits >= 2); }},
    Setting{c10::kCPU, Use::kAnyKernel, [] { return at::get_num_threads(); },
            [](int threads) { at::set_num_threads(threads); }},
    Setting{c10::kCPU, Use::kAnyKernel, FlushesDenormals,
            [](int on) { Context::setFlushDenormal(on != 0); }},
    Switch<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>(c10::kCPU, Use::kAnyKernel),
    Switch<&Context::deterministicMkldnn, &Context::setDeterministicMkldnn>(c10::kCPU),
    Switch<&Context::userEnabledNNPACK, &Context::setUserEnabledNNPACK>(c10::kCPU),
    Switch<&Context::allowFP16ReductionCPU, &Context::setAllowFP16ReductionCPU>(c10::kCPU),
    Precision<Backend::MKLDNN, Op::MATMUL>(),
    Precision<Backend::MKLDNN, Op::CONV>(),
    Precision<Backend::MKLDNN, Op::RNN>(),
    Switch<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>(c10::kCUDA),
    Switch<&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN>(c10::kCUDA),
    Switch<&Context::deterministicCuDNN, &Context::setDeterministicCuDNN>(c10::kCUDA),
    Switch<&Context::allowFP16AccumulationCuBLAS, &Context::setAllowFP16AccumulationCuBLAS>(
        c10::kCUDA),
    Reduction<&Context::allowFP16ReductionCuBLAS, &Context::setAllowFP16ReductionCuBLAS>(),
    Reduction<&Context::allowBF16ReductionCuBLAS, &Context::setAllowBF16ReductionCuBLAS>(),
    Precision<Backend::CUDA, Op::MATMUL>(),
    Precision<Backend::CUDA, Op::CONV>(),
    Setting{c10::kCUDA, Use::kLibraries,
            [] { return static_cast<int>(Global().blasPreferredBackend()); },
            [](int blas) { Global().setBlasPreferredBackend(static_cast<at::BlasBackend>(blas)); }},
    Setting{c10::kCUDA, Use::kLibraries,
            [] { return static_cast<int>(Global().linalgPreferredBackend()); },
            [](int which) {
              Global().setLinalgPreferredBackend(static_cast<at::LinalgBackend>(which));
            }},
};

}  // namespace

// Attention's switches are not among them: they choose the op, before it is seen.
Settings::Settings(Scope scope) {
  static_assert(kSettings.size() <= std::tuple_size_v<decltype(values_)>);
  values_.fill(kUnread);
  for (size_t i = 0; i < kSettings.size(); ++i) {
    const Setting& setting = kSettings[i];
    if (setting.device.value_or(scope.device) == scope.device &&
        (setting.use != Use::kLibraries || scope.libraries) &&
        (setting.use != Use::kDefaultDtype || scope.default_dtype)) {
      values_[i] = static_cast<int16_t>(setting.get());
    }
  }
}

bool Settings::AgreeWith(const Settings& wider) const {
  return std::ranges::equal(values_, wider.values_,
                            [](int own, int other) { return own == kUnread || own == other; });
}

Settings::InForce::InForce(const Settings& settings) {
  for (size_t i = 0; i < kSettings.size(); ++i) {
    const Setting& setting = kSettings[i];
    if (settings.values_[i] == kUnread || setting.get() == settings.values_[i]) continue;
    undo_.emplace_back([&setting, before = setting.get_own()] { setting.set(before); });
    setting.set(settings.values_[i]);
  }
}

Settings::InForce::~InForce() {
  for (const auto& undo : std::views::reverse(undo_)) undo();
}

}  // namespace lowtide::core
