# Defines lowtide::cuda: CUDA's headers, LibTorch's CUDA libraries and the macro LOWTIDE_CUDA. It is
# empty if this torch has no CUDA. Neither nvcc nor a driver is needed.

add_library(lowtide::cuda INTERFACE IMPORTED)
if(NOT EXISTS "${TORCH_ROOT}/lib/libc10_cuda.so")
  return()
endif()

# The packages that pip put beside torch come first, because torch loads those.
cmake_path(GET TORCH_ROOT PARENT_PATH site)
file(GLOB roots ${site}/nvidia/cu[0-9]* ${site}/nvidia/cuda_runtime ${site}/nvidia/cuda_nvcc
     ${site}/nvidia/nvtx)
list(APPEND roots ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} /usr/local/cuda /usr)
# NVIDIA's runtime package lacks crt/. Triton, which torch depends on, has it.
list(APPEND roots ${site}/triton/backends/nvidia)

set(includes)
foreach(header cuda_runtime_api.h crt/host_defines.h nvtx3/nvToolsExt.h)
  unset(folder)
  find_path(folder ${header} PATHS ${roots} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
  if(NOT folder)
    message(WARNING "This torch has CUDA, but ${header} was not found, so Lowtide will run on "
                    "CPUs only. Install the CUDA toolkit, or pass -DCUDAToolkit_ROOT=DIR.")
    return()
  endif()
  list(APPEND includes ${folder})
endforeach()

# The same name as torch asks for, so that the loader gives both one copy.
file(STRINGS ${TORCH_ROOT}/lib/libc10_cuda.so cudart_name LIMIT_COUNT 1 REGEX "^libcudart.*\\.so")
find_file(cudart ${cudart_name} PATHS ${TORCH_ROOT} ${roots}
          PATH_SUFFIXES lib lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE} NO_DEFAULT_PATH NO_CACHE)
if(NOT cudart)
  message(FATAL_ERROR "This torch needs ${cudart_name}, which was not found. Reinstall torch, or "
                      "pass -DCUDAToolkit_ROOT=DIR.")
endif()
cmake_path(GET cudart PARENT_PATH LOWTIDE_CUDART_DIR)

target_compile_definitions(lowtide::cuda INTERFACE LOWTIDE_CUDA)
target_include_directories(lowtide::cuda INTERFACE ${includes})
target_link_libraries(lowtide::cuda INTERFACE
  ${TORCH_ROOT}/lib/libc10_cuda.so ${TORCH_ROOT}/lib/libtorch_cuda.so ${cudart})
