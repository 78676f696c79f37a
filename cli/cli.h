// The `lowtide` command.

#ifndef LOWTIDE_CLI_CLI_H_
#define LOWTIDE_CLI_CLI_H_

#include <string>
#include <vector>

#include "models/opener.h"

namespace lowtide::core {

// Runs the command and returns its exit status. `arguments` is without the program's name.
// `open_python_model` opens what only Python can run: `.pt2` files and `file.py:function`.
int Main(const std::vector<std::string>& arguments, const ModelOpener& open_python_model = nullptr);

}  // namespace lowtide::core

#endif  // LOWTIDE_CLI_CLI_H_
