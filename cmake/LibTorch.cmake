# Defines lowtide::torch from TORCH_ROOT, the folder of the torch wheel or of LibTorch, and sets
# LOWTIDE_LIBTORCH_VERSION. It is installed too, for find_package(lowtide).
#
# PyTorch's own TorchConfig.cmake is not used: for a CUDA wheel it demands nvcc and a matching
# toolkit, and Lowtide has no device code.

if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "LibTorch was not found. Run `pip install torch`, or pass -DTORCH_ROOT=DIR.")
endif()
if(NOT EXISTS "${TORCH_ROOT}/include/torch/headeronly/version.h")
  message(FATAL_ERROR "The LibTorch in ${TORCH_ROOT} is too old. Lowtide needs 2.11 or later.")
endif()
file(STRINGS ${TORCH_ROOT}/include/torch/headeronly/version.h LOWTIDE_LIBTORCH_VERSION
     REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM LOWTIDE_LIBTORCH_VERSION REPLACE "^.* " "")
list(JOIN LOWTIDE_LIBTORCH_VERSION . LOWTIDE_LIBTORCH_VERSION)
if(LOWTIDE_LIBTORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "${TORCH_ROOT} is torch ${LOWTIDE_LIBTORCH_VERSION}. Lowtide needs 2.11 or "
                      "later: run `pip install --upgrade torch`.")
endif()

add_library(lowtide::torch INTERFACE IMPORTED)
target_include_directories(lowtide::torch INTERFACE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_link_libraries(lowtide::torch INTERFACE
  ${TORCH_ROOT}/lib/libtorch.so ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)
# The GPU's kernels register themselves as their library loads; no symbol refers to it.
target_link_options(lowtide::torch INTERFACE LINKER:--no-as-needed)
