# Defines lowtide::torch from the torch wheel, or from a LibTorch folder named by TORCH_ROOT.
#
# PyTorch's own TorchConfig.cmake is not used: for a CUDA wheel it demands nvcc and a matching
# toolkit, and Lowtide has no device code.

if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "LibTorch was not found. Run `pip install torch`, or pass -DTORCH_ROOT=DIR.")
endif()

add_library(lowtide::torch INTERFACE IMPORTED)
target_include_directories(lowtide::torch INTERFACE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_link_libraries(lowtide::torch INTERFACE
  ${TORCH_ROOT}/lib/libtorch.so ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)
# The GPU's kernels register themselves as their library loads; no symbol refers to it.
target_link_options(lowtide::torch INTERFACE LINKER:--no-as-needed)
