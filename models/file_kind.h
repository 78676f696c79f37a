// Tells what a file is from its contents, before anything in it is compiled or unpickled.

#ifndef LOWTIDE_MODELS_FILE_KIND_H_
#define LOWTIDE_MODELS_FILE_KIND_H_

#include <cstdint>
#include <string>
#include <unordered_map>

#include "absl/status/statusor.h"

namespace lowtide::core {

enum class FileKind : uint8_t {
  kTorchScript,
  kEarlyTorchScript,  // From PyTorch 1.2 or before.
  kExportedProgram,   // torch.export.save
  kTensors,           // torch.save of tensors or a state dict.
  kPickledModule,     // torch.save of an nn.Module.
  kPlainPickle,       // Also torch.save before PyTorch 1.6.
  kNumpy,
  kSafetensors,
  kUnknown,
};

// Fails if the file is missing, damaged, or past the limits in docs/command.md.
absl::StatusOr<FileKind> IdentifyFile(const std::string& path);

// What a TorchScript file was saved with as `_extra_files`, by name. Throws if it is damaged.
std::unordered_map<std::string, std::string> ReadExtraFiles(const std::string& path);

// The error for a file that is not whole.
absl::Status Damaged(const std::string& path);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_FILE_KIND_H_
