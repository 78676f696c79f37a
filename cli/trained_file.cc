#include "cli/trained_file.h"

#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "cli/command.h"
#include "models/errors.h"

namespace lowtide::core {
namespace {

constexpr const char* kTrainForReal =
    "give files of real data to --input, and to --target unless the model returns its loss.";

}  // namespace

TrainedFile::TrainedFile(std::string path, const std::string& model_path) : path_(std::move(path)) {
  std::error_code ignored;
  replaces_model_ = std::filesystem::equivalent(path_, model_path, ignored);
}

void TrainedFile::Watch(TrainerOptions& options) {
  if (path_.empty()) return;
  options.rewinds = true;
  options.on_stand_in = [this](const std::string& what) {
    if (replaces_model_) {
      return absl::InvalidArgumentError(absl::StrCat("-o would replace the model ", path_,
                                                     " with weights trained on ", what,
                                                     ". Name another file, or ", kTrainForReal));
    }
    stand_ins_.insert(what);
    return absl::OkStatus();
  };
}

absl::Status TrainedFile::Save(const Trainer& trainer) {
  if (path_.empty()) return absl::OkStatus();
  LOWTIDE_RETURN_IF_ERROR(trainer.Save(path_));
  if (!stand_ins_.empty() && !std::exchange(warned_, true)) {
    Warn(absl::StrCat("The weights in ", path_, " were trained on ",
                      absl::StrJoin(stand_ins_, " and "),
                      ", so they are good only for tests. To teach the model, ", kTrainForReal));
  }
  return absl::OkStatus();
}

absl::Status TrainedFile::Rescue(Trainer& trainer, const absl::Status& failure, int64_t steps) {
  if (path_.empty()) return failure;
  int64_t whole = 0;
  const absl::Status saved = Catching([&] {
    LOWTIDE_ASSIGN_OR_RETURN(whole, trainer.Rewind());
    return whole > 0 ? Save(trainer) : absl::OkStatus();
  });
  const auto adding = [&](absl::StatusCode code, const auto&... words) {
    return absl::Status(code, absl::StrCat(failure.message(), "\n", words...));
  };
  if (!saved.ok()) {
    return adding(absl::StatusCode::kDataLoss, "The weights could not be saved, so ", path_,
                  " was not written.\n  cause: ", saved.message());
  }
  if (whole == 0)
    return adding(failure.code(), "No step finished, so ", path_, " was not written.");
  return adding(failure.code(), "Saved the weights after step ", whole, " of ", steps, " in ",
                path_, ".");
}

}  // namespace lowtide::core
