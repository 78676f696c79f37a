#include "models/optimizer.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "models/errors.h"

namespace lowtide::core {
namespace {

constexpr double kBeta1 = 0.9;
constexpr double kBeta2 = 0.999;
constexpr double kEpsilon = 1e-8;
constexpr double kWeightDecay = 0.01;

at::Tensor Real(const at::TensorBase& base) {
  at::Tensor tensor(base);
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

// The fused kernel walks memory, so it needs the layout of the state, which is dense.
at::Tensor LaidOutLike(const at::Tensor& tensor, const at::Tensor& state) {
  for (int64_t i = 0; i < tensor.dim(); ++i) {
    if (tensor.size(i) > 1 && tensor.stride(i) != state.stride(i)) {
      return at::zeros_like(state).copy_(tensor);
    }
  }
  return tensor;
}

// Throws for what the kernels would refuse only on coming to this parameter.
void CheckUpdate(OptimizerKind kind, const NamedTensor& parameter) {
  const at::Tensor weight(parameter.tensor);
  if (!weight.grad().defined()) return;
  const auto refuse = [&](const char* fault) {
    throw StatusError(absl::InvalidArgumentError(
        absl::StrCat("The optimizer cannot update ", parameter.name, ": ", fault)));
  };
  if (kind == OptimizerKind::kAdamW && weight.grad().layout() != at::kStrided) {
    refuse("AdamW cannot use its sparse gradient. Use --optimizer sgd.");
  }
  if (c10::isFloat8Type(weight.scalar_type())) refuse("it has 8 bits. Keep it in 16 or more.");
  if (weight.layout() == at::kStrided && at::has_internal_overlap(weight) == at::MemOverlap::Yes) {
    refuse("its elements share memory, as after expand(). Clone it in the model.");
  }
}

}  // namespace

Optimizer::Optimizer(OptimizerKind kind, double learning_rate, std::vector<NamedTensor> parameters)
    : kind_(kind), learning_rate_(learning_rate), parameters_(std::move(parameters)) {
  if (kind_ != OptimizerKind::kAdamW) return;
  const at::NoGradGuard no_grad;
  for (const NamedTensor& parameter : parameters_) {
    const at::Tensor weight = Real(parameter.tensor);
    moments_.push_back({at::zeros_like(weight), at::zeros_like(weight),
                        at::zeros({}, weight.options().dtype(at::kFloat))});
  }
}

void Optimizer::Step() {
  const at::NoGradGuard no_grad;
  for (const NamedTensor& parameter : parameters_) CheckUpdate(kind_, parameter);
  if (kind_ == OptimizerKind::kSgd) StepSgd();
  if (kind_ == OptimizerKind::kAdamW) StepAdamW();
  torn_ = false;
}

void Optimizer::StepSgd() {
  // A list of mixed types would fall back to one kernel for each tensor.
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> groups;
  for (const NamedTensor& parameter : parameters_) {
    const at::Tensor weight(parameter.tensor);
    if (!weight.grad().defined()) continue;
    auto& [weights, gradients] = groups[weight.scalar_type()];
    weights.push_back(weight);
    gradients.push_back(weight.grad());
  }
  torn_ = true;
  for (const auto& [dtype, group] : groups) {
    at::_foreach_add_(group.first, group.second, -learning_rate_);
  }
}

void Optimizer::StepAdamW() {
  struct Group {
    std::vector<at::Tensor> originals, weights, gradients, averages, average_squares, steps;
  };
  std::map<at::ScalarType, Group> groups;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor gradient = at::Tensor(parameters_[i].tensor).grad();
    if (!gradient.defined()) continue;
    const at::Tensor average(moments_[i].average);
    Group& group = groups[average.scalar_type()];
    group.originals.push_back(Real(parameters_[i].tensor));
    group.weights.push_back(LaidOutLike(group.originals.back(), average));
    group.gradients.push_back(LaidOutLike(Real(gradient), average));
    group.averages.push_back(average);
    group.average_squares.emplace_back(moments_[i].average_square);
    group.steps.emplace_back(moments_[i].step);
  }
  torn_ = true;
  for (const auto& [dtype, group] : groups) {
    at::_foreach_add_(group.steps, 1);
    at::_fused_adamw_(group.weights, group.gradients, group.averages, group.average_squares,
                      /*max_exp_avg_sqs=*/{}, group.steps, learning_rate_, kBeta1, kBeta2,
                      kWeightDecay, kEpsilon, /*amsgrad=*/false, /*maximize=*/false);
    for (size_t i = 0; i < group.weights.size(); ++i) {
      if (!group.weights[i].is_same(group.originals[i])) group.originals[i].copy_(group.weights[i]);
    }
  }
}

void Optimizer::Reset() {
  torn_ = false;
  for (const NamedTensor& state : State()) at::Tensor(state.tensor).zero_();
}

std::vector<NamedTensor> Optimizer::State() const {
  std::vector<NamedTensor> state;
  for (size_t i = 0; i < moments_.size(); ++i) {
    const std::string& name = parameters_[i].name;
    state.push_back({name + ".exp_avg", Kind::kOptimizerState, moments_[i].average});
    state.push_back({name + ".exp_avg_sq", Kind::kOptimizerState, moments_[i].average_square});
    state.push_back({name + ".step", Kind::kOptimizerState, moments_[i].step});
  }
  return state;
}

}  // namespace lowtide::core
