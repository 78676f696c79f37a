#include "python/locator.h"

#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <string_view>
#include <utility>

namespace lowtide::core {
namespace {

namespace py = pybind11;

std::string DirOf(const char* package) {
  const auto file = py::module_::import(package).attr("__file__").cast<std::string>();
  return file.substr(0, file.rfind('/') + 1);
}

template <typename T>
py::object Steal(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

// TorchScript calls its modules out of Python's sight. It lists them as "name(Class)::method".
std::string WithScriptedModules(std::string path) {
  for (const std::string& call : torch::jit::currentModuleHierarchy()) {
    const std::string name = call.substr(0, call.find_first_of("(:"));
    if (name == "TOP" || name == "SELF" || name == "CALL_FUNCTION") continue;
    path += (path.empty() ? "" : ".") + name;
  }
  return path;
}

}  // namespace

Locator::Locator()
    : call_code_(
          py::module_::import("torch.nn").attr("Module").attr("_call_impl").attr("__code__")),
      library_dirs_{DirOf("torch"), DirOf("lowtide")},
      checkpoint_file_(library_dirs_[0] + "utils/checkpoint.py") {}

Location Locator::Locate() {
  Location location;
  std::vector<py::object> calls;  // Innermost first.
  auto object = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (object) {
    auto* frame = reinterpret_cast<PyFrameObject*>(object.ptr());
    const py::object code = Steal(PyFrame_GetCode(frame));
    const char* name = PyUnicode_AsUTF8(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
    if (name == nullptr) PyErr_Clear();
    const std::string_view file = name != nullptr ? name : "";
    if (code.is(call_code_)) calls.push_back(object);
    saw_checkpoint_ = saw_checkpoint_ || file == checkpoint_file_;
    if (location.source.empty() &&
        std::ranges::none_of(library_dirs_, [&](auto& dir) { return file.starts_with(dir); })) {
      location.source = std::string(file) + ":" + std::to_string(PyFrame_GetLineNumber(frame));
    }
    object = Steal(PyFrame_GetBack(frame));
  }
  for (const py::object& call : calls) {
    const auto found = paths_.find(py::object(call.attr("f_locals")["self"]).ptr());
    if (found == paths_.end()) continue;
    location.module = WithScriptedModules(found->second);
    // A loss is often a module too, but one with nothing in it.
    const py::object outermost = calls.back().attr("f_locals")["self"];
    location.in_model =
        py::len(outermost.attr("_modules")) + py::len(outermost.attr("_parameters")) > 0;
    return location;
  }
  location.in_model = !calls.empty();
  if (calls.empty()) return location;
  AddRoot(calls.back().attr("f_locals")["self"]);
  return Locate();
}

void Locator::AddRoot(const py::handle& module) {
  if (paths_.contains(module.ptr())) return;
  // The first root's modules go by the names in its state dict; the others' by their root's class.
  const bool first = paths_.empty();
  roots_.emplace_back(module);
  AddPaths(module, first ? "" : py::type::of(module).attr("__name__").cast<std::string>());
}

void Locator::AddPaths(const py::handle& module, const std::string& path) {
  if (module.is_none() || !paths_.try_emplace(module.ptr(), path).second) return;
  const std::string prefix = path.empty() ? "" : path + ".";
  for (const py::handle item : module.attr("_modules").attr("items")()) {
    const auto [name, child] = item.cast<std::pair<std::string, py::object>>();
    AddPaths(child, prefix + name);
  }
}

py::list Locator::Roots() const {
  py::list alive;
  for (const py::weakref& root : roots_) {
    if (const py::object module = root(); !module.is_none()) alive.append(module);
  }
  return alive;
}

void Locator::Clear() {
  paths_.clear();
  roots_.clear();
}

}  // namespace lowtide::core
