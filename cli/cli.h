// The `lowtide` command.

#ifndef LOWTIDE_CLI_CLI_H_
#define LOWTIDE_CLI_CLI_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lowtide::core {

// As in models/model.h, which would bring in LibTorch.
class Model;
struct ModelSource;
using ModelOpener = std::function<absl::StatusOr<std::unique_ptr<Model>>(const ModelSource&)>;

// Runs the command and returns its exit status. `arguments` is without the program's name.
// `open_python_model` opens what only Python can run: `.pt2` files and `file.py:function`.
int Main(const std::vector<std::string>& arguments, const ModelOpener& open_python_model = nullptr);

}  // namespace lowtide::core

#endif  // LOWTIDE_CLI_CLI_H_
