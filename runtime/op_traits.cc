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
  if (op.hasTag(at::Tag::inplace_view) && !name.starts_with("resize")) return Role::kRestride;
  if (schema.is_mutable()) return Role::kKernel;
  // These alias their input with nothing in their schemas to say so.
  if (IsOneOf(name, {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})) {
    return Role::kView;
  }
  const bool aliases = std::ranges::any_of(
      schema.returns(), [](const c10::Argument& result) { return result.alias_info() != nullptr; });
  return aliases ? Role::kView : Role::kKernel;
}

OpTraits::Growth GrowthOf(std::string_view name) {
  using Growth = OpTraits::Growth;
  if (IsOneOf(name, {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation", "_int_mm"})) {
    return Growth::kMatmul;
  }
  if (StartsWithOneOf(name, {"nonzero", "masked_select", "unique", "_unique"})) {
    return Growth::kSelection;
  }
  if (IsOneOf(name, {"convolution", "_convolution"})) return Growth::kConvolution;
  if (IsOneOf(name, {"embedding", "index", "index_select"})) return Growth::kLookup;
  if (name == "embedding_dense_backward") return Growth::kTable;
  if (name == "repeat") return Growth::kRepeat;
  if (StartsWithOneOf(name, {"upsample_", "_upsample_"})) return Growth::kResample;
  return Growth::kBroadcast;
}

void DescribeRegion(std::string_view name, OpTraits& op) {
  using Region = OpTraits::Region;
  op.region = name.ends_with("forward")    ? Region::kForward
              : name.ends_with("backward") ? Region::kBackward
                                           : Region::kInference;
  op.random = true;
  if (op.handle.schema().overload_name() == "foreign") return;
  op.role = OpTraits::Role::kKernel;
  op.skimmable = true;
  op.rerunnable = op.region == Region::kForward;
  // The region's own body keeps a rerun from writing to them.
  if (op.rerunnable) op.access[kRegionWrittenArgument] = OpTraits::Access::kStatistics;
}

}  // namespace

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
    if (argument.name() == "dtype") dtype_argument = index;
    if (IsOneOf(argument.name(), {"size", "input_size", "input_sizes"})) size_argument = index;
    ++index;
  }
  writes = schema.is_mutable() || normalizes;
  if (schema.name().starts_with("lowtide::compiled_")) DescribeRegion(name, *this);
  if (role != Role::kKernel || region != Region::kNone) return;

  growth = GrowthOf(name);
  // cuDNN's RNN keeps its dropout state where no rerun can restore it.
  rerunnable = !has_out && !op.hasTag(at::Tag::nondeterministic_bitwise) &&
               !StartsWithOneOf(name, {"_cudnn_rnn", "_cudnn_init", "miopen_rnn", "resize",
                                       "record_stream", "_foreach"});
  racy = StartsWithOneOf(
      name, {"index_add", "index_copy", "index_put", "_index_put", "index_reduce", "scatter", "put",
             "bincount", "histc", "cumsum", "max_unpool", "median", "kthvalue"});
  random = op.hasTag(at::Tag::nondeterministic_seeded);
  allocates = StartsWithOneOf(name, {"empty", "new_empty"});
  fills = IsOneOf(name, {"fill_", "zero_", "copy_", "bernoulli_", "normal_", "uniform_", "random_",
                         "exponential_"});
  batch_norm = name == "native_batch_norm";
  convolves = growth == Growth::kConvolution || name == "convolution_backward";
  casts = name == "_to_copy";
  copies = name.find("copy") != std::string_view::npos;
  // What is left unwritten or copied into may be a weight that sharded training refills.
  skimmable = !allocates && !(writes && copies) && growth != Growth::kSelection;
}

}  // namespace lowtide::core
