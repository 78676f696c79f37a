#include "cli/model_flags.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "govern/limit.h"
#include "models/errors.h"
#include "report/progress.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

constexpr double kDefaultLearningRate = 1e-3;  // PyTorch's, for both optimizers.

absl::StatusOr<OptimizerKind> ParseOptimizer(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "sgd") return OptimizerKind::kSgd;
  if (word == "adamw") return OptimizerKind::kAdamW;
  if (word == "none") return OptimizerKind::kNone;
  return absl::InvalidArgumentError(
      absl::StrCat("There is no optimizer '", text, "'. Use sgd, adamw or none."));
}

absl::StatusOr<std::optional<c10::ScalarType>> ParseAutocast(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word.empty() || word == "none") return std::nullopt;
  if (ParseDtype(word).name == "bfloat16") return c10::ScalarType::BFloat16;
  return absl::InvalidArgumentError(absl::StrCat(
      "--autocast takes bf16 or none, not '", text,
      "'. float16 needs a gradient scaler: use lowtide.limit in your own loop for that."));
}

absl::Status LoadLibrary(const std::string& path) {
  // Without a slash, dlopen searches the system's folders and not the current one.
  std::error_code ignored;
  const std::string name =
      std::filesystem::exists(path, ignored) ? std::filesystem::absolute(path).string() : path;
  if (dlopen(name.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "Cannot load ", path, ". Pass a shared library that was built for this PyTorch.\n  cause: ",
      dlerror()));  // NOLINT(concurrency-mt-unsafe): glibc keeps it for each thread.
}

absl::Status CheckSwapDir(const std::string& path) {
  std::error_code ignored;
  if (path.empty() ||
      (std::filesystem::is_directory(path, ignored) && access(path.c_str(), W_OK) == 0)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--swap-dir ", path, " is not a folder that can be written. Create it first."));
}

}  // namespace

void AddModelFlags(CLI::App& app, ModelFlags* model) {
  app.add_option("MODEL", model->path, "A TorchScript file, a .pt2 file or file.py:function")
      ->required();
  app.add_option(
      "--input", model->inputs,
      "For each argument: 32x3x224x224, 8x512:int64:0..30000, a file, a folder of batches, "
      "int:16000, float:0.5, bool:true, str:text or none");
  app.add_option("--device", model->device,
                 "cpu, cuda or cuda:N; by default the GPU if there is one");
  app.add_option("--autocast", model->autocast, "bf16, to run forward and the loss under autocast");
  app.add_option("--optimizer", model->optimizer, "sgd, adamw or none");
  AddNumber(app, "--lr", model->learning_rate, "The learning rate; by default 0.001");
  app.add_option("--loss", model->loss, "cross-entropy, mse, bce or a TorchScript file");
  app.add_option("--target", model->target, "What the loss compares with, written like an input");
  app.add_option("--method", model->method, "The model's method to call");
  app.add_option("--load-library", model->libraries, "Shared libraries that define custom ops");
  app.add_option("--host-limit", model->host_limit,
                 "The most to have on the host at once; by default what it can spare");
  app.add_option("--swap-dir", model->swap_dir, "Where a CPU run keeps its swap file");
  AddInteger(app, "--seed", model->seed, 0, "Seeds random inputs and the model's random numbers");
  app.add_flag("--deterministic", model->deterministic,
               "Use only kernels that give the same bits in every run");
}

std::vector<std::string> FilesRead(const ModelFlags& flags) {
  std::vector<std::string> files = {flags.path, flags.loss};
  files.insert(files.end(), flags.libraries.begin(), flags.libraries.end());
  if (const size_t colon = flags.path.rfind(':'); colon != std::string::npos) {
    files.push_back(flags.path.substr(0, colon));  // file.py:function
  }
  std::vector<std::string> specs = flags.inputs;
  specs.push_back(flags.target);
  for (const std::string& text : specs) {
    const absl::StatusOr<InputSpec> spec = ParseInputSpec(text);  // SetUp reports its faults.
    if (const auto* batches = spec.ok() ? std::get_if<TensorFiles>(&*spec) : nullptr) {
      files.insert(files.end(), batches->paths.begin(), batches->paths.end());
    }
  }
  return files;
}

absl::StatusOr<ModelSetup> SetUp(const ModelFlags& flags, const Context& context) {
  ModelSetup setup;
  TrainerOptions& trainer = setup.trainer;
  trainer.path = flags.path;
  trainer.method = flags.method;
  trainer.open_python_model = context.open_python_model;
  trainer.loss = flags.loss;
  trainer.learning_rate = flags.learning_rate.value_or(kDefaultLearningRate);
  trainer.seed = static_cast<uint64_t>(flags.seed);
  trainer.deterministic = flags.deterministic;
  trainer.warn = Warn;
  for (const std::string& input : flags.inputs) {
    LOWTIDE_ASSIGN_OR_RETURN(trainer.inputs.emplace_back(), ParseInputSpec(input));
  }
  if (!flags.target.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(trainer.target, ParseInputSpec(flags.target));
  }
  LOWTIDE_ASSIGN_OR_RETURN(trainer.optimizer, ParseOptimizer(flags.optimizer));
  LOWTIDE_ASSIGN_OR_RETURN(trainer.autocast, ParseAutocast(flags.autocast));

  LOWTIDE_ASSIGN_OR_RETURN(setup.profile.host_limit_bytes, ParseHostLimitFlag(flags.host_limit));
  LOWTIDE_RETURN_IF_ERROR(CheckSwapDir(flags.swap_dir));
  setup.profile.swap_dir = flags.swap_dir;

  // cuBLAS reads this as it starts, and repeats its results only with a fixed workspace.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet.
  if (flags.deterministic) setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  LOWTIDE_ASSIGN_OR_RETURN(trainer.device, OpenDevice(flags.device));
  for (const std::string& library : flags.libraries) LOWTIDE_RETURN_IF_ERROR(LoadLibrary(library));
  return setup;
}

absl::StatusOr<std::unique_ptr<Trainer>> OpenTrainer(const ModelSetup& setup,
                                                     std::optional<int64_t> budget_bytes) {
  Subject subject;
  subject.device = setup.trainer.device;
  const BudgetSpec budget =
      budget_bytes ? BudgetSpec{.form = BudgetSpec::Form::kBytes, .bytes = *budget_bytes}
                   : BudgetSpec();
  LOWTIDE_ASSIGN_OR_RETURN(
      const std::shared_ptr<Limit> limit,
      Limit::Create(subject, {.budget = budget,
                              .host_limit_bytes = setup.profile.host_limit_bytes,
                              .swap_dir = setup.profile.swap_dir}));
  LOWTIDE_RETURN_IF_ERROR(limit->Impose());
  const absl::Cleanup remove = [&] { limit->Remove(/*recall=*/false); };
  return Trainer::Create(setup.trainer);
}

absl::StatusOr<Profile> ProfileTrainer(Trainer& trainer, ProfileOptions options) {
  ProgressBar bar("Profiling");
  options.progress = bar.Callback();
  Profile profile;
  LOWTIDE_RETURN_IF_ERROR(Catching([&] {
    LOWTIDE_RETURN_IF_ERROR(trainer.Start());
    LOWTIDE_RETURN_IF_ERROR(trainer.LoadBatch(trainer.LargestBatch()));
    LOWTIDE_ASSIGN_OR_RETURN(profile,
                             ProfileStep([&] { trainer.Step(); }, trainer.subject(), options));
    return absl::OkStatus();
  }));
  return profile;
}

}  // namespace lowtide::core
