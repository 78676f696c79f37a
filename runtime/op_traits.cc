#include "runtime/op_traits.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "runtime/hash.h"
#include "runtime/region.h"

namespace lowtide::core {
namespace {

using Names = std::initializer_list<std::string_view>;

bool IsOneOf(std::string_view name, Names names) {
  return std::ranges::find(names, name) != names.end();
}

bool StartsWithOneOf(std::string_view name, Names prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

OpTraits::Role RoleOf(const c10::OperatorHandle& op, std::string_view name) {
  using Role = OpTraits::Role;
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::")) return Role::kForeign;
  // These keep state in their arguments with nothing in their schemas to say so.
  if (StartsWithOneOf(name, {"_cudnn_rnn", "miopen_rnn"})) return Role::kForeign;
  if (IsOneOf(name, {"record_stream", "_has_compatible_shallow_copy_type"}) ||
      (op.hasTag(at::Tag::inplace_view) && !name.starts_with("resize"))) {
    return Role::kMetadata;
  }
  if (schema.is_mutable()) return Role::kKernel;
  // These alias their input with nothing in their schemas to say so.
  if (IsOneOf(name, {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})) {
    return Role::kView;
  }
  const bool aliases = std::ranges::any_of(
      schema.returns(), [](const c10::Argument& result) { return result.alias_info() != nullptr; });
  return aliases ? Role::kView : Role::kKernel;
}

void DescribeRegion(std::string_view name, OpTraits& op) {
  using Region = OpTraits::Region;
  op.region = name.ends_with("forward")    ? Region::kForward
              : name.ends_with("backward") ? Region::kBackward
                                           : Region::kInference;
  op.random = true;
  if (op.handle.schema().overload_name() == "foreign") return;
  op.role = OpTraits::Role::kKernel;
  if (op.region != Region::kForward) return;
  op.repeats = OpTraits::Repeats::kAlways;
  // The region's own body keeps a rerun from writing to them.
  op.access[kRegionWrittenArgument] = OpTraits::Access::kStatistics;
}

// No tag tells which kernels add with atomics, so only those that are known not to are trusted.
bool IsRepeatable(const c10::OperatorHandle& op, std::string_view name) {
  if (op.hasTag(at::Tag::pointwise) || op.hasTag(at::Tag::reduction)) return true;
  if (name.ends_with('_')) name.remove_suffix(1);
  // clang-format off
  return IsOneOf(name, {
      "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "_addmm_activation", "_convolution",
      "_fused_rms_norm", "_grouped_mm", "_log_softmax", "_prelu_kernel", "_safe_softmax",
      "_softmax", "_to_copy", "_weight_norm_interface", "addmm", "addmv", "arange", "avg_pool2d",
      "avg_pool3d", "baddbmm", "batch_norm_elemt", "bernoulli", "bmm", "cat", "clone", "col2im",
      "constant_pad_nd", "convolution", "copy", "cudnn_batch_norm", "dot", "embedding",
      "exponential", "eye", "fill", "flip", "floor_divide", "full", "full_like", "gather", "gelu",
      "glu", "hardswish", "im2col", "index", "index_select", "linspace", "log_sigmoid_forward",
      "masked_fill", "mkldnn_rnn_layer", "mm", "mse_loss", "mv", "native_dropout",
      "native_group_norm", "native_layer_norm", "nll_loss_forward", "normal", "ones", "ones_like",
      "pixel_shuffle", "pixel_unshuffle", "rand", "rand_like", "randint", "randn", "randn_like",
      "random", "repeat", "roll", "scalar_tensor", "slice_scatter", "sort", "stack", "tril", "triu",
      "uniform", "where", "zero", "zeros", "zeros_like"}) ||
    StartsWithOneOf(name, {
      "_fft_", "_native_batch_norm", "_scaled_dot_product_", "_thnn_fused_", "_upsample_",
      "adaptive_max_pool", "empty", "max_pool", "native_batch_norm", "new_", "reflection_pad",
      "replication_pad", "upsample_"});
  // clang-format on
}

}  // namespace

bool AlwaysRepeats(const std::string& name, const std::string& overload) {
  const auto op = c10::Dispatcher::singleton().findSchema({"aten::" + name, overload});
  return op && IsRepeatable(*op, name);
}

OpTraits::OpTraits(const c10::OperatorHandle& op) : handle(op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name =
      std::string_view(schema.name()).substr(schema.name().rfind(':') + 1);
  name_hash = Mix(Mix(0, schema.name()), schema.overload_name());
  role = RoleOf(op, name);
  returns = schema.returns().size();

  const bool normalizes = name.find("batch_norm") != std::string_view::npos &&
                          !name.ends_with("backward") && !name.ends_with("no_training") &&
                          !name.ends_with("no_update") && !name.ends_with("functional");
  bool has_out = false;
  for (int index = 0; const c10::Argument& argument : schema.arguments()) {
    const c10::AliasInfo* alias = argument.alias_info();
    if (normalizes && argument.name().starts_with("running_")) {
      access.push_back(Access::kStatistics);
    } else {
      access.push_back(alias != nullptr && alias->isWrite() ? Access::kWrite : Access::kRead);
    }
    has_out = has_out || argument.is_out();
    if (argument.name() == "training") training_argument = index;
    if (argument.name() == "generator") generator_argument = index;
    if (argument.name() == "device") device_argument = index;
    ++index;
  }
  writes = schema.is_mutable() || normalizes;
  if (schema.name().starts_with("lowtide::compiled_")) DescribeRegion(name, *this);
  collective = schema.name().starts_with("c10d::") || schema.name().starts_with("_c10d_functional");
  draws = schema.name().starts_with("aten::") && op.hasTag(at::Tag::nondeterministic_seeded) &&
          !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  if (role != Role::kKernel || region != Region::kNone) return;

  lists = StartsWithOneOf(name, {"_foreach_", "_amp_foreach_", "_fused_ada", "_fused_sgd"}) &&
          !has_out && std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
            return result.type()->kind() == c10::TypeKind::ListType;
          });
  shares = name == "_lazy_clone";
  if (!has_out && !lists && !shares && !op.hasTag(at::Tag::nondeterministic_bitwise) &&
      !StartsWithOneOf(name, {"_cudnn_init", "resize"})) {
    repeats = IsRepeatable(op, name) && !name.ends_with("backward") ? Repeats::kAlways
                                                                    : Repeats::kIfDeterministic;
  }
  random = op.hasTag(at::Tag::nondeterministic_seeded);
  allocates = StartsWithOneOf(name, {"empty", "new_empty"});
  reads_shapes = name.starts_with("new_") || (name.ends_with("_like") && name != "randint_like");
  gathers = name == "embedding";
  fills = IsOneOf(name, {"fill_", "zero_", "copy_", "bernoulli_", "normal_", "uniform_", "random_",
                         "exponential_"});
  pointwise = op.hasTag(at::Tag::pointwise);
  multiplies = IsOneOf(name, {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation"});
  batch_norm = name == "native_batch_norm";
  convolves = IsOneOf(name, {"convolution", "_convolution", "convolution_backward"});
  if (!has_out && (multiplies || convolves || StartsWithOneOf(name, {"_scaled_dot_product_"}))) {
    rows = Rows::kFirst;
  } else if (!has_out && StartsWithOneOf(name, {"_softmax", "_log_softmax", "_safe_softmax",
                                                "native_layer_norm", "_fused_rms_norm"})) {
    rows = Rows::kLeading;
  }
  casts = name == "_to_copy";
  copies = name.find("copy") != std::string_view::npos;
}

}  // namespace lowtide::core
