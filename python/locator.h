// Says which module and which line of the user's Python an op comes from.
//
// It reads the interpreter's stack, so it needs no hooks and runs no Python code, either of which
// the model, or torch.compile, could notice.

#ifndef LOWTIDE_PYTHON_LOCATOR_H_
#define LOWTIDE_PYTHON_LOCATOR_H_

#include <pybind11/pybind11.h>

#include <string>
#include <unordered_map>
#include <vector>

#include "profiler/subject.h"

namespace lowtide::core {

// All of it needs the GIL.
class Locator {
 public:
  Locator();

  Location Locate();

  // Paths are relative to the outermost module that is running, or to one given here.
  void AddRoot(const pybind11::handle& module);
  // Those that are still alive: it keeps no model from being freed.
  pybind11::list Roots() const;
  void Clear();

  bool saw_checkpoint() const { return saw_checkpoint_; }

 private:
  void AddPaths(const pybind11::handle& module, const std::string& path);

  pybind11::object call_code_;
  std::vector<std::string> library_dirs_;
  std::string checkpoint_file_;
  std::vector<pybind11::weakref> roots_;
  std::unordered_map<PyObject*, std::string> paths_;
  bool saw_checkpoint_ = false;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PYTHON_LOCATOR_H_
