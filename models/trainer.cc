#include "models/trainer.h"

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/status.h"
#include "models/autocast.h"
#include "models/batch.h"
#include "models/errors.h"
#include "models/inputs.h"
#include "models/loss.h"
#include "models/open.h"
#include "models/undo.h"
#include "models/values.h"

namespace lowtide::core {
namespace {

using c10::IValue;

std::vector<at::Generator> Generators(c10::Device device) {
  std::vector<at::Generator> generators = {at::globalContext().defaultGenerator(at::kCPU)};
  if (!device.is_cpu()) generators.push_back(at::globalContext().defaultGenerator(device));
  return generators;
}

void Seed(c10::Device device, uint64_t seed) {
  for (at::Generator& generator : Generators(device)) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

// For each batch that will be used, the size of its files.
absl::StatusOr<std::vector<uintmax_t>> BatchSizes(const TrainerOptions& options) {
  std::vector<InputSpec> specs = options.inputs;
  if (options.target) specs.push_back(*options.target);
  std::vector<uintmax_t> sizes(1);
  int64_t batches = 1;
  for (const InputSpec& spec : specs) {
    const auto* files = std::get_if<TensorFiles>(&spec);
    if (files == nullptr || files->paths.size() == 1) continue;
    if (batches > 1 && batches != std::ssize(files->paths)) {
      return absl::InvalidArgumentError(
          absl::StrCat("One folder has ", batches, " batches and another has ", files->paths.size(),
                       ". Give each the same number of files."));
    }
    batches = std::ssize(files->paths);
    sizes.resize(static_cast<size_t>(std::min(batches, options.steps.value_or(batches))));
    for (size_t i = 0; i < sizes.size(); ++i) {
      // A damaged file should stop a run before it starts, not hours into it.
      if (options.steps) LOWTIDE_RETURN_IF_ERROR(CheckBatchFile(files->paths[i]));
      sizes[i] += std::filesystem::file_size(files->paths[i]);
    }
  }
  return sizes;
}

std::vector<NamedTensor> Trainable(const Model& model) {
  std::vector<NamedTensor> tensors = model.Tensors();
  std::erase_if(tensors, [](const NamedTensor& named) {
    return named.kind != Kind::kParameter || !named.tensor.requires_grad();
  });
  return tensors;
}

// A range of one value, such as a mask of ones, is not random.
bool IsRandom(const InputSpec& spec) {
  const auto* tensor = std::get_if<RandomTensor>(&spec);
  return tensor != nullptr && (!tensor->range || tensor->range->low != tensor->range->high);
}

bool MayHoldTarget(const TrainerOptions& options) {
  return !options.target && options.inputs.size() == 1 &&
         std::holds_alternative<TensorFiles>(options.inputs[0]);
}

absl::Status CannotDifferentiate(const std::string& reason) {
  return absl::InvalidArgumentError(
      absl::StrCat("PyTorch cannot differentiate this model, so it cannot be trained. Analyse it ",
                   "with `lowtide profile --forward-only`.\n  cause: ", reason));
}

class Loop : public Trainer {
 public:
  Loop(TrainerOptions options, std::unique_ptr<Model> model, Loss loss,
       std::vector<uintmax_t> batch_sizes)
      : options_(std::move(options)),
        model_(std::move(model)),
        loss_(std::move(loss)),
        batch_sizes_(std::move(batch_sizes)),
        parameters_(Trainable(*model_)),
        optimizer_(options_.forward_only ? OptimizerKind::kNone : options_.optimizer,
                   options_.learning_rate, parameters_) {
    if (options_.rewinds) undo_.emplace(*model_);
  }

  Subject subject() const override {
    return {.name = std::filesystem::path(options_.path).filename().string(),
            .device = options_.device,
            .tensors = [this] { return Tensors(); },
            .locate = [this] { return model_->Locate(); },
            .script_as_written = model_->IsScript()};
  }

  std::string Signature() const override { return model_->Signature(); }

  absl::StatusOr<Listing> List(bool measure) override {
    if (!measure) return model_->List(nullptr);
    LOWTIDE_RETURN_IF_ERROR(Start());
    const AutocastScope autocast(options_.device.type(), options_.autocast);
    return model_->List(&arguments_);
  }

  void Remember() override { restore_ = model_->Snapshot(nullptr); }

  absl::Status Start() override {
    ClearGradients();
    if (restore_) restore_();
    optimizer_.Reset();
    steps_ = 0;
    in_step_ = false;
    batch_ = std::nullopt;
    LOWTIDE_RETURN_IF_ERROR(LoadBatch(0));
    Seed(options_.device, options_.seed);
    return absl::OkStatus();
  }

  void SetInputs(std::vector<InputSpec> inputs, std::optional<InputSpec> target) override {
    options_.inputs = std::move(inputs);
    options_.target = std::move(target);
  }

  int64_t LargestBatch() const override {
    return std::ranges::max_element(batch_sizes_) - batch_sizes_.begin();
  }

  absl::Status LoadBatch(int64_t index) override {
    // Here, as a step is timed and followed. Before the first there is nothing to lose.
    if (undo_) undo_->Mark(/*copy=*/steps_ > 0);
    index %= std::ssize(batch_sizes_);
    if (batch_ == index) return absl::OkStatus();
    arguments_.clear();
    targets_.clear();
    // Random inputs are the same in every batch, and leave the model's random numbers alone.
    at::Generator generator = Generators(options_.device).back();
    const at::Tensor state = generator.get_state();
    generator.set_current_seed(~options_.seed);
    LOWTIDE_ASSIGN_OR_RETURN(auto inputs, MakeInputs(options_.inputs, index, options_.device));
    if (MayHoldTarget(options_)) {
      LOWTIDE_ASSIGN_OR_RETURN(Batch batch,
                               SplitBatch(*model_, inputs, IsNamedLoss(options_.loss)));
      arguments_ = std::move(batch.arguments);
      targets_ = std::move(batch.targets);
      target_in_doubt_ = batch.in_doubt;
    } else {
      LOWTIDE_ASSIGN_OR_RETURN(arguments_, model_->Bind(std::move(inputs)));
    }
    if (options_.target) {
      LOWTIDE_ASSIGN_OR_RETURN(targets_, MakeInputs({*options_.target}, index, options_.device));
    }
    generator.set_state(state);
    if (parameters_.empty() && !options_.forward_only) {
      for (const at::Tensor& input : InputTensors()) {
        if (input.is_floating_point() || input.is_complex()) input.set_requires_grad(true);
      }
    }
    batch_ = index;
    batch_has_run_ = false;
    return absl::OkStatus();
  }

  void Step() override {
    in_step_ = true;
    ClearGradients();
    const at::AutoGradMode gradients(!options_.forward_only);
    at::Tensor loss;
    {
      const AutocastScope autocast(options_.device.type(), options_.autocast);
      // The output goes before backward starts, as in `loss = criterion(model(x), y)`.
      const IValue output = Forward();
      if (!options_.forward_only) loss = LossOf(output);
    }
    if (!options_.forward_only) {
      Backward(loss);
      last_loss_ = loss.detach();
      loss.reset();
    }
    model_->DetachState();
    if (undo_) undo_->NoteWrites();
    if (!options_.forward_only && options_.optimizer != OptimizerKind::kNone) {
      MarkPhase(Phase::kOptimizer);
      optimizer_.Step();
    }
    batch_has_run_ = true;
    in_step_ = false;
    ++steps_;
  }

  absl::StatusOr<int64_t> Rewind() override {
    ClearGradients();  // The step may have failed for lack of room.
    if (!in_step_ || steps_ == 0) return steps_;
    if (!undo_ || optimizer_.torn()) {
      return absl::DataLossError("The step failed with only some of the weights updated.");
    }
    LOWTIDE_RETURN_IF_ERROR(undo_->Apply());
    in_step_ = false;
    return steps_;
  }

  double LastLoss() const override { return last_loss_.item<double>(); }

  std::vector<Digest> Digests() const override {
    std::vector<Digest> digests;
    std::vector<at::Tensor> tensors;
    const auto add = [&](std::string what, const at::TensorBase& tensor) {
      digests.push_back({.what = std::move(what)});
      tensors.emplace_back(tensor);
    };
    add("the loss", last_loss_);
    const std::vector<NamedTensor> all = Tensors();
    for (const NamedTensor& named : all) {
      if (named.tensor.requires_grad()) {
        add("the gradient of " + named.name, at::Tensor(named.tensor).grad());
      }
    }
    for (const NamedTensor& named : all) {
      if (named.kind == Kind::kParameter) add("the weight " + named.name, named.tensor);
      if (named.kind == Kind::kBuffer) add("the buffer " + named.name, named.tensor);
    }
    for (const at::Generator& generator : Generators(options_.device)) {
      add("the random state of " + generator.device().str(), generator.get_state());
    }
    const std::vector<uint64_t> hashes = HashTensors(tensors);
    for (size_t i = 0; i < digests.size(); ++i) digests[i].hash = hashes[i];
    return digests;
  }

  absl::Status Save(const std::string& path) const override {
    return ReplaceFile(path, [this](const Sink& sink) { return model_->Save(sink); });
  }

 private:
  std::vector<at::Tensor> InputTensors() const {
    return TensorsIn(c10::ivalue::Tuple::create(arguments_));
  }

  std::vector<NamedTensor> Tensors() const {
    std::vector<NamedTensor> tensors = model_->Tensors();
    int number = 0;
    for (const at::Tensor& input : InputTensors()) {
      tensors.push_back({absl::StrCat("input ", ++number), Kind::kInput, input});
    }
    for (const at::Tensor& target : TensorsIn(c10::ivalue::Tuple::create(targets_))) {
      tensors.push_back({"target", Kind::kInput, target});
    }
    for (NamedTensor& state : optimizer_.State()) tensors.push_back(std::move(state));
    return tensors;
  }

  void ClearGradients() {
    last_loss_.reset();
    for (const NamedTensor& named : parameters_) at::Tensor(named.tensor).mutable_grad().reset();
    if (!parameters_.empty()) return;
    for (const at::Tensor& input : InputTensors()) {
      if (input.requires_grad()) input.mutable_grad().reset();
    }
  }

  // Runs `work`. The first time that a batch is used, a failure is put down to the user's input,
  // in the words of `explain`.
  template <typename Work, typename Explain>
  auto Blaming(const Work& work, const Explain& explain) const {
    try {
      return work();
    } catch (const StatusError&) {
      throw;
    } catch (const std::exception& error) {
      if (batch_has_run_ || IsOutOfMemory(error)) throw;
      const std::string reason = Reason(error);
      if (absl::StrContains(reason, "does not have a deterministic implementation")) {
        throw StatusError(absl::InvalidArgumentError(absl::StrCat(
            reason.substr(0, reason.find(',')), ". Run this model without --deterministic.")));
      }
      throw StatusError(explain(reason));
    }
  }

  IValue Forward() {
    return Blaming([this] { return model_->Forward(arguments_); },
                   [this](const std::string& reason) {
                     return absl::InvalidArgumentError(absl::StrCat(
                         "The model fails on these inputs. Check their shapes, types and ranges.",
                         "\n  cause: ", reason, "\n  signature: ", Signature(),
                         "\n  inputs: ", Describe(c10::ivalue::Tuple::create(arguments_))));
                   });
  }

  void OnStandInLoss() {
    if (options_.warn && target_in_doubt_ && !std::exchange(has_doubted_, true)) {
      options_.warn(
          "All of the batch has gone to the model, whose output is no loss. If it has a target, "
          "last or as `labels`, name the loss, as in --loss cross-entropy.");
    }
    if (!options_.on_stand_in) return;
    if (absl::Status status = options_.on_stand_in("the stand-in loss"); !status.ok()) {
      throw StatusError(std::move(status));
    }
  }

  at::Tensor LossOf(const IValue& output) {
    MarkPhase(Phase::kLoss);
    at::Tensor loss =
        Blaming([&] { return loss_(output, targets_, [this] { OnStandInLoss(); }); },
                [&](const std::string& reason) {
                  return absl::InvalidArgumentError(absl::StrCat(
                      "The loss fails. Check --loss and --target.\n  cause: ", reason,
                      "\n  output: ", Describe(output),
                      "\n  target: ", targets_.empty() ? "none" : Describe(targets_.front())));
                });
    if (!loss.defined() || !loss.requires_grad()) {
      throw StatusError(CannotDifferentiate(
          absl::StrCat("its output, ", Describe(output), ", has no gradient with respect to ",
                       parameters_.empty() ? "its inputs." : "its parameters.")));
    }
    return loss;
  }

  void Backward(const at::Tensor& loss) const {
    Blaming([&] { loss.backward(); }, CannotDifferentiate);
  }

  TrainerOptions options_;
  std::unique_ptr<Model> model_;
  Loss loss_;
  std::vector<uintmax_t> batch_sizes_;
  std::vector<NamedTensor> parameters_;  // Those that are trained.
  Optimizer optimizer_;
  std::function<void()> restore_;
  std::optional<Undo> undo_;
  int64_t steps_ = 0;  // Whole ones, since Start.
  bool in_step_ = false;

  std::optional<int64_t> batch_;
  bool batch_has_run_ = false;
  bool target_in_doubt_ = false;
  bool has_doubted_ = false;
  std::vector<IValue> arguments_;
  std::vector<IValue> targets_;
  at::Tensor last_loss_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(TrainerOptions options) {
  if (options.deterministic) {
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    at::globalContext().setDeterministicCuDNN(true);
    // Filling costs a pass over every new tensor, and no correct kernel reads what it would fill.
    at::globalContext().setDeterministicFillUninitializedMemory(false);
  }
  LOWTIDE_ASSIGN_OR_RETURN(auto batch_sizes, BatchSizes(options));
  const auto tell = [listener = options.on_stand_in](const char* what) {
    return listener ? listener(what) : absl::OkStatus();
  };
  if (std::ranges::any_of(options.inputs, IsRandom)) LOWTIDE_RETURN_IF_ERROR(tell("random inputs"));
  if (options.target && IsRandom(*options.target)) LOWTIDE_RETURN_IF_ERROR(tell("a random target"));
  LOWTIDE_ASSIGN_OR_RETURN(
      Loss loss, MakeLoss(options.loss, options.target || MayHoldTarget(options), options.device));
  // A model that Python builds draws its weights now.
  Seed(options.device, options.seed);
  LOWTIDE_ASSIGN_OR_RETURN(
      std::unique_ptr<Model> model,
      OpenModel({options.path, options.method, options.device}, options.open_python_model));
  if (!options.forward_only) {
    LOWTIDE_ASSIGN_OR_RETURN(const std::vector<std::string> warnings, model->StartTraining());
    if (options.warn) std::ranges::for_each(warnings, options.warn);
  }
  return std::make_unique<Loop>(std::move(options), std::move(model), std::move(loss),
                                std::move(batch_sizes));
}

}  // namespace lowtide::core
