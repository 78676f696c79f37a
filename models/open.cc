#include "models/open.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/print_handler.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>

#include <filesystem>
#include <iostream>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "models/binding.h"
#include "models/errors.h"
#include "models/file_kind.h"
#include "models/flat_graph.h"
#include "models/node_runner.h"
#include "models/values.h"

namespace lowtide::core {
namespace {

namespace jit = torch::jit;
using c10::IValue;

bool AnyNode(jit::Block& block, const std::function<bool(jit::Node&)>& test) {
  for (jit::Node* node : block.nodes()) {
    if (test(*node)) return true;
    for (jit::Block* inner : node->blocks()) {
      if (AnyNode(*inner, test)) return true;
    }
  }
  return false;
}

// The device that `node` names outright, if any.
std::optional<c10::Device> FixedDevice(jit::Node& node) {
  if (node.kind() == c10::prim::Constant && node.output()->type() == c10::DeviceObjType::get()) {
    return jit::constant_as<c10::Device>(node.output());
  }
  if (node.kind() != c10::aten::device || node.inputs().size() != 1) return std::nullopt;
  const std::optional<IValue> name = jit::toIValue(node.input());
  if (!name || !name->isString()) return std::nullopt;
  return c10::Device(name->toStringRef());
}

// Runs the method's own nodes in the interpreter. The default executor would rewrite them after the
// first call, into other ops with other bits.
class TorchScriptModel : public Model {
 public:
  TorchScriptModel(const jit::Module& module, jit::Function& method,
                   std::shared_ptr<jit::Graph> graph, ModelSource source)
      : module_(module),
        schema_(method.getSchema()),
        graph_(std::move(graph)),
        code_(graph_, method.name()),
        source_(std::move(source)),
        extra_files_(ReadExtraFiles(source_.path)) {}

  std::string Signature() const override { return SignatureText(schema_); }

  absl::StatusOr<std::vector<IValue>> Bind(std::vector<IValue> inputs) const override {
    return BindArguments(schema_, std::move(inputs));
  }

  IValue Forward(std::vector<IValue> arguments) override {
    // For forks and calls through interfaces, which are not inlined.
    const jit::GraphOptimizerEnabledGuard as_written(false);
    arguments.insert(arguments.begin(), module_._ivalue());
    try {
      jit::InterpreterState(code_).run(arguments);
    } catch (const std::exception& error) {
      const std::string advice = IsOutOfMemory(error) ? "" : DeviceAdvice(Reason(error));
      if (advice.empty()) throw;
      throw StatusError(absl::InvalidArgumentError(advice));
    }
    return std::move(arguments.front());
  }

  std::vector<NamedTensor> Tensors() const override {
    std::vector<NamedTensor> tensors;
    absl::flat_hash_set<const c10::TensorImpl*> seen;  // Tied weights count once.
    const auto add = [&](const std::string& name, Kind kind, const at::Tensor& tensor) {
      if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
        tensors.push_back({name, kind, tensor});
      }
    };
    for (const auto& [name, tensor] : module_.named_parameters()) {
      add(name, Kind::kParameter, tensor);
    }
    // State may be kept in any attribute, not only in registered buffers.
    for (const auto& [name, value] : module_.named_attributes()) {
      if (value.isModule()) continue;
      for (const at::Tensor& tensor : TensorsIn(value)) add(name, Kind::kBuffer, tensor);
    }
    return tensors;
  }

  absl::Status Save(const Sink& sink) const override {
    jit::Module module = module_;
    if (switched_to_training_) module.eval();
    absl::Status status = Catching([&] {
      const auto write = [&](const void* bytes, size_t count) {
        sink({static_cast<const char*>(bytes), count});
        return count;
      };
      jit::ExportModule(module, write, extra_files_);
      return absl::OkStatus();
    });
    if (switched_to_training_) module.train();
    return status;
  }

  absl::StatusOr<std::vector<std::string>> StartTraining() override {
    std::vector<std::string> warnings;
    // Freezing folds the parameters and the mode into the code.
    if (!module_.hasattr("training") && module_.parameters().size() == 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          source_.path, " is frozen: its weights are constants, so it cannot be trained. Save it ",
          "without torch.jit.freeze, or analyse it with `lowtide profile --forward-only`."));
    }
    if (module_.is_training()) return warnings;
    const bool reads_mode = AnyNode(*graph_->block(), [](jit::Node& node) {
      return node.kind() == c10::prim::GetAttr && node.s(c10::attr::name) == "training";
    });
    if (reads_mode) {
      module_.train();
      switched_to_training_ = true;
    } else {
      warnings.push_back(absl::StrCat(
          source_.path, " was saved in eval mode, and a trace stays in it: dropout is off and ",
          "batch norm does not learn its statistics. Call model.train() before tracing."));
    }
    return warnings;
  }

  bool IsScript() const override { return true; }
  Location Locate() const override { return LocateRunningNode(); }

  void DetachState() override {
    MapTensors(module_._ivalue(), [](const at::Tensor& tensor) {
      return tensor.is_leaf() ? tensor : tensor.detach();
    });
  }

  std::function<void()> Snapshot(const TensorTest& skip) override {
    return Preserve(module_._ivalue(), skip);
  }

  absl::StatusOr<Listing> List(const std::vector<IValue>* arguments) override {
    if (arguments == nullptr) return ListNodes(*graph_);
    const jit::GraphOptimizerEnabledGuard as_written(false);
    std::vector<IValue> stack = *arguments;
    stack.insert(stack.begin(), module_._ivalue());
    absl::StatusOr<Listing> listing = MeasureNodes(*graph_, stack, source_.device);
    if (!absl::IsInvalidArgument(listing.status())) return listing;
    const std::string reason(listing.status().message());
    const std::string advice = DeviceAdvice(reason);
    return absl::InvalidArgumentError(
        advice.empty() ? absl::StrCat(reason, "\n  signature: ", Signature()) : advice);
  }

 private:
  // Empty unless a fixed device may explain `reason`. A script can name another device and work,
  // so this is asked only after a failure.
  std::string DeviceAdvice(const std::string& reason) const {
    const std::string lower = absl::AsciiStrToLower(reason);
    const auto says = [&](const char* word) { return absl::StrContains(lower, word); };
    if (!says("device") && !says("cuda") && !says("gpu")) return "";
    std::string advice;
    AnyNode(*graph_->block(), [&](jit::Node& node) {
      const std::optional<c10::Device> fixed = FixedDevice(node);
      if (!fixed || *fixed == source_.device || *fixed == source_.device.type() ||
          (fixed->is_cpu() && source_.device.is_cpu())) {
        return false;
      }
      advice = absl::StrCat(source_.path, " has the device ", fixed->str(),
                            " fixed in its code, as a trace does, but runs on ",
                            source_.device.str(), ". Pass --device ", fixed->str(),
                            ", or trace it again on ", source_.device.str(),
                            ". PyTorch says: ", reason.substr(0, reason.find('\n')));
      return true;
    });
    return advice;
  }

  jit::Module module_;
  c10::FunctionSchema schema_;
  std::shared_ptr<jit::Graph> graph_;
  jit::Code code_;
  ModelSource source_;
  jit::ExtraFilesMap extra_files_;
  bool switched_to_training_ = false;
};

absl::Status ExplainLoadError(const std::string& path, const std::string& reason) {
  for (const std::string label : {"Unknown builtin op: ", "Unknown type name "}) {
    const size_t found = reason.find(label);
    if (found == std::string::npos) continue;
    const size_t begin = found + label.size();
    const std::string name = reason.substr(begin, reason.find('\n', begin) - begin - 1);
    return absl::InvalidArgumentError(
        absl::StrCat(path, " needs ", name, ", which this PyTorch does not have. ",
                     name.starts_with("aten::") || name.starts_with("prim::")
                         ? "Export the model again with this version of PyTorch."
                         : "Pass the shared library that defines it with --load-library FILE.so."));
  }
  return absl::InvalidArgumentError(
      absl::StrCat(path, " is damaged, or was saved by a PyTorch that this one cannot follow. ",
                   "Export it again. PyTorch says: ", reason));
}

absl::StatusOr<std::unique_ptr<Model>> OpenTorchScript(const ModelSource& source) {
  // Standard output is for the command's results.
  jit::setPrintHandler([](const std::string& text) { std::cerr << text; });
  try {
    const jit::Module module = jit::load(source.path, source.device);
    const std::optional<jit::Method> method = module.find_method(source.method);
    if (!method) {
      std::vector<std::string> names;
      for (const jit::Method& other : module.get_methods()) names.push_back(other.name());
      return absl::InvalidArgumentError(
          absl::StrCat(source.path, " has no method '", source.method,
                       "'. Pass --method with one of: ", absl::StrJoin(names, ", "), "."));
    }
    LOWTIDE_ASSIGN_OR_RETURN(auto graph, Flatten(method->function()));
    return std::make_unique<TorchScriptModel>(module, method->function(), std::move(graph), source);
  } catch (const std::exception& error) {
    if (IsOutOfMemory(error)) throw;
    return ExplainLoadError(source.path, Reason(error));
  }
}

absl::Status Refuse(const std::string& path, const std::string& what) {
  return absl::InvalidArgumentError(absl::StrCat(
      path, " ", what, ". Build the model in Python and save it with ",
      "torch.jit.trace(model, inputs).save(path), or pass file.py:function for a function that ",
      "returns it."));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> OpenModel(const ModelSource& source,
                                                 const ModelOpener& open_python_model) {
  const std::string& path = source.path;
  std::error_code ignored;
  const bool names_function = absl::StrContains(path, ".py:") || path.ends_with(".py");
  FileKind kind = FileKind::kExportedProgram;
  if (!names_function || (!path.ends_with(".py") && std::filesystem::exists(path, ignored))) {
    LOWTIDE_ASSIGN_OR_RETURN(kind, IdentifyFile(path));
  }
  switch (kind) {
    case FileKind::kTorchScript:
      return OpenTorchScript(source);
    case FileKind::kExportedProgram:
      if (open_python_model) return open_python_model(source);
      return absl::InvalidArgumentError(
          absl::StrCat("Only Python can run ", path, ", and this build of the command has none. ",
                       "Use the `lowtide` that pip installs, or save the model as TorchScript."));
    case FileKind::kEarlyTorchScript:
      return absl::InvalidArgumentError(
          absl::StrCat(path, " is TorchScript from PyTorch 1.2 or before, which PyTorch no longer ",
                       "reads. Load and save it once with PyTorch 1.3 to 1.13."));
    case FileKind::kTensors:
    case FileKind::kSafetensors:
    case FileKind::kNumpy:
      return Refuse(path, "holds a state dict or other tensors, without the model's code");
    case FileKind::kPickledModule:
      return Refuse(path, "is a pickled module from torch.save, which needs its Python classes");
    case FileKind::kPlainPickle:
      return Refuse(path, "is a pickle (a state dict or module from torch.save), not TorchScript");
    case FileKind::kUnknown:
      break;
  }
  return Refuse(path, "is not a TorchScript file");
}

}  // namespace lowtide::core
