#include "python/locator.h"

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
    location.module = found->second;
    return location;
  }
  if (calls.empty()) return location;
  AddRoot(calls.back().attr("f_locals")["self"]);
  return Locate();
}

void Locator::AddRoot(const py::handle& module) {
  if (paths_.contains(module.ptr())) return;
  // The first root's modules go by the names in its state dict; the others' by their root's class.
  const bool first = paths_.empty();
  roots_.append(module);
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

py::list Locator::TakeRoots() {
  paths_.clear();
  return std::exchange(roots_, py::list());
}

}  // namespace lowtide::core
