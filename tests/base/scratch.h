// A test with an empty folder of its own.

#ifndef LOWTIDE_TESTS_BASE_SCRATCH_H_
#define LOWTIDE_TESTS_BASE_SCRATCH_H_

#include <unistd.h>

#include <filesystem>
#include <string>

#include "gtest/gtest.h"

namespace lowtide::core {

class ScratchTest : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(Path("")); }
  void TearDown() override { std::filesystem::remove_all(Path("")); }

  static std::string Path(const std::string& name) {
    return ::testing::TempDir() + "lowtide-test-" + std::to_string(getpid()) + "/" + name;
  }
};

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_BASE_SCRATCH_H_
