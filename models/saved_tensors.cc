// LibTorch's unpickler lacks some of the functions that Python's pickles call. It does hand a class
// that it does not know to its caller, so these functions pass as classes, and each result comes
// back boxed in an object.

#include "models/saved_tensors.h"

#include <ATen/ops/_nested_view_from_buffer.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/unpickler.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "models/errors.h"
#include "models/sparse.h"
#include "models/values.h"

namespace lowtide::core {
namespace {

using c10::IValue;
using Arguments = std::vector<IValue>;

IValue Layout(const Arguments& arguments) {
  constexpr std::array<std::pair<const char*, at::Layout>, 5> kLayouts = {{
      {"torch.sparse_coo", at::kSparse},
      {"torch.sparse_csr", at::kSparseCsr},
      {"torch.sparse_csc", at::kSparseCsc},
      {"torch.sparse_bsr", at::kSparseBsr},
      {"torch.sparse_bsc", at::kSparseBsc},
  }};
  const std::string& name = arguments.at(0).toStringRef();
  for (const auto& [known, layout] : kLayouts) {
    if (name == known) return layout;
  }
  throw std::invalid_argument(absl::StrCat("The layout ", name, " is not known."));
}

IValue Size(const Arguments& arguments) {
  std::vector<int64_t> sizes;
  for (const IValue& size : arguments.at(0).toTupleRef().elements()) sizes.push_back(size.toInt());
  return sizes;
}

// The layout, then a tuple of the parts, the sizes and perhaps whether it is coalesced.
IValue Sparse(const Arguments& arguments) {
  const Arguments data = arguments.at(1).toTupleRef().elements().vec();
  const std::vector<at::Tensor> parts = TensorsIn(arguments[1]);
  const bool coalesced = data.at(data.size() - 1).isBool() && data.back().toBool();
  return MakeSparse(arguments[0].toLayout(), parts, data.at(parts.size()).toIntVector(), coalesced);
}

IValue Nested(const Arguments& arguments) {
  return at::_nested_view_from_buffer(arguments.at(0).toTensor(), arguments.at(1).toTensor(),
                                      arguments.at(2).toTensor(), arguments.at(3).toTensor());
}

IValue Parameter(const Arguments& arguments) { return arguments.at(0); }

// The state of a UserDict, which is what Hugging Face's tokenizers, processors and collators give.
IValue Entries(const Arguments& state) { return state.at(0).toGenericDict().at("data"); }

IValue Nothing(const Arguments& /*arguments*/) { return {}; }

struct Function {
  const char* module;
  const char* name;
  IValue (*call)(const Arguments&);
};

constexpr std::array kFunctions = {
    Function{"torch.serialization", "_get_layout", Layout},
    Function{"torch", "Size", Size},
    Function{"torch._utils", "_rebuild_sparse_tensor", Sparse},
    Function{"torch._utils", "_rebuild_nested_tensor", Nested},
    Function{"torch._utils", "_rebuild_parameter", Parameter},
    Function{"transformers", "BatchEncoding", Entries},
    Function{"transformers", "BatchFeature", Entries},
    Function{"tokenizers", "Encoding", Nothing},  // A BatchEncoding's offsets, and their bytes.
    Function{"_codecs", "encode", Nothing},
};

// Moves torch's functions to another module, where LibTorch neither refuses them nor takes them for
// its own. The pickle's length stays the same.
void Rename(std::string& pickle) {
  // LibTorch writes sparse tensors in a form of its own, without a layout's name, and reads those.
  const bool from_python = absl::StrContains(pickle, "\n_get_layout\n");
  for (const auto& [module, name, call] : kFunctions) {
    if (!absl::StartsWith(module, "torch") || (call == Sparse && !from_python)) continue;
    const std::string global = absl::StrCat("c", module, "\n", name, "\n");
    absl::StrReplaceAll({{global, absl::StrCat("cT", global.substr(2))}}, &pickle);
  }
}

const Function* FindFunction(const std::string& name) {
  const auto* found = std::ranges::find(kFunctions, name, &Function::name);
  return found != kFunctions.end() ? found : nullptr;
}

c10::StrongTypePtr Resolve(const c10::QualifiedName& name) {
  const std::string& whole = name.qualifiedName();
  if (absl::StrContains(whole, '[')) {  // The type of a list or dict that LibTorch wrote.
    return {nullptr, torch::jit::Unpickler::defaultTypeParser(whole)};
  }
  if (FindFunction(name.name()) != nullptr) {
    return {nullptr, c10::ClassType::create(name, {})};
  }
  throw std::invalid_argument(
      name.name() == "_rebuild_njt"
          ? "A jagged tensor exists only in Python. Nest it with layout=torch.strided, or pad it."
          : absl::StrCat("It needs ", whole, ", which exists only in Python."));
}

IValue Unbox(const IValue& value) {
  return MapLeaves(value, [](const IValue& leaf) {
    return leaf.isObject() ? leaf.toObjectRef().getSlot(0) : leaf;
  });
}

c10::intrusive_ptr<c10::ivalue::Object> Call(const c10::StrongTypePtr& type,
                                             const IValue& arguments) {
  const Function* function = FindFunction(type.type_->expectRef<c10::ClassType>().name()->name());
  auto box = c10::ivalue::Object::create(type, 1);
  const IValue given = Unbox(arguments);  // An object's state need not be a tuple.
  box->setSlot(
      0, function->call(given.isTuple() ? given.toTupleRef().elements().vec() : Arguments{given}));
  return box;
}

IValue Unpickle(const std::string& path) {
  caffe2::serialize::PyTorchStreamReader archive(path);
  std::string pickle(archive.getRecordSize("data.pkl"), '\0');
  archive.getRecord("data.pkl", pickle.data(), pickle.size());
  Rename(pickle);
  size_t at = 0;
  const auto read = [&](char* buffer, size_t most) {
    const size_t count = pickle.copy(buffer, most, at);
    at += count;
    return count;
  };
  const auto storage = [&](const std::string& key) {
    return std::get<0>(archive.getRecord("data/" + key));
  };
  return Unbox(
      torch::jit::Unpickler(read, Resolve, Call, storage, c10::Device(c10::kCPU)).parse_ivalue());
}

}  // namespace

absl::StatusOr<IValue> ReadSavedTensors(const std::string& path) {
  try {
    IValue value = Unpickle(path);
    if (!TensorsIn(value).empty()) return value;
    return absl::InvalidArgumentError(absl::StrCat(path, " holds no tensor. Save one in it."));
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Cannot read tensors from ", path,
        ". Save them alone or in a plain tuple, list or dict.\n  cause: ", Reason(error)));
  }
}

}  // namespace lowtide::core
