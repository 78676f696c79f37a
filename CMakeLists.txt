cmake_minimum_required(VERSION 3.25)
project(lowtide VERSION 0.1.0 LANGUAGES C CXX)

option(LOWTIDE_TORCH "Build the parts that need LibTorch" ON)
option(LOWTIDE_PYTHON "Build the Python package, if Python's headers are there" ON)
option(LOWTIDE_TESTS "Build the C++ tests" OFF)
option(LOWTIDE_WERROR "Treat warnings as errors" OFF)
option(LOWTIDE_UNITY "Compile each folder as one file" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_C_FLAGS_RELEASE ${CMAKE_CXX_FLAGS_RELEASE})
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# GNU ld takes seconds to read LibTorch's symbols, for each program.
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold LOWTIDE_MOLD)
if(LOWTIDE_MOLD)
  add_link_options(-fuse-ld=mold)
endif()

include(cmake/Libraries.cmake)

add_library(lowtide_common INTERFACE)
target_include_directories(lowtide_common INTERFACE . include)
target_compile_options(lowtide_common INTERFACE
  -Wall -Wextra -fno-semantic-interposition $<$<BOOL:${LOWTIDE_WERROR}>:-Werror>)
target_link_libraries(lowtide_common INTERFACE lowtide_libraries)

# Headers are most of what the compiler reads, so two sets are precompiled: base's for the code
# without LibTorch, and runtime's for the code with it. Abseil's containers and statuses stay
# out, as GCC would lose the pragma with which they silence a false warning.
set(plain_headers
  <algorithm> <filesystem> <functional> <map> <memory> <optional> <span> <string> <vector>
  <absl/strings/str_cat.h> <absl/strings/str_format.h>)
set(torch_headers ${plain_headers}
  <ATen/Context.h> <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <ATen/core/ivalue.h>)

function(lowtide_precompile headers owner)
  target_precompile_headers(lowtide_${owner} PRIVATE ${headers})
  foreach(user IN LISTS ARGN)
    target_precompile_headers(lowtide_${user} REUSE_FROM lowtide_${owner})
  endforeach()
endfunction()

# Each folder is one static library, so a test links only what it tests.
function(lowtide_part name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  add_library(lowtide_${name} STATIC ${sources})
  target_link_libraries(lowtide_${name} PUBLIC lowtide_common ${ARGN})
  set(LOWTIDE_OBJECTS ${LOWTIDE_OBJECTS} $<TARGET_OBJECTS:lowtide_${name}> PARENT_SCOPE)
endfunction()

# Each file would otherwise instantiate the same templates of the libraries'.
set(CMAKE_UNITY_BUILD ${LOWTIDE_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

lowtide_part(base)
lowtide_part(graph lowtide_base)
lowtide_part(planner lowtide_graph)
lowtide_part(predict lowtide_planner)
lowtide_part(report lowtide_predict)
lowtide_precompile("${plain_headers}" base graph planner predict report)
include(report/embed.cmake)
include(predict/cost/embed.cmake)
# Training spends its time in this file's loops, which these flags let the compiler vectorize.
set_source_files_properties(predict/cost/network.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-math-errno" SKIP_PRECOMPILE_HEADERS ON)

if(LOWTIDE_TORCH)
  if(NOT TORCH_ROOT)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/find_torch.py
                    OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
  include(cmake/LibTorch.cmake)
  include(cmake/Cuda.cmake)

  lowtide_part(runtime lowtide_planner lowtide::torch lowtide::cuda)
  lowtide_part(profiler lowtide_runtime lowtide_predict)
  lowtide_part(govern lowtide_profiler lowtide_report)
  lowtide_part(models lowtide_profiler)
  lowtide_part(api lowtide_govern)
  lowtide_part(cli lowtide_models lowtide_govern)
  lowtide_precompile("${torch_headers}" runtime profiler govern models api cli)
  target_compile_definitions(lowtide_cli PRIVATE LOWTIDE_VERSION="${PROJECT_VERSION}")

  # The runtime registers with PyTorch's dispatcher, so a process must hold one copy of it: the
  # command, the Python module and users' programs all load this library.
  add_library(lowtide SHARED ${LOWTIDE_OBJECTS})
  add_library(lowtide::lowtide ALIAS lowtide)
  target_include_directories(lowtide INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_compile_features(lowtide INTERFACE cxx_std_20)
  target_link_libraries(lowtide PUBLIC lowtide::torch PRIVATE lowtide_common lowtide::cuda)

  add_executable(lowtide_command cli/main.cc)
  set_target_properties(lowtide_command PROPERTIES OUTPUT_NAME lowtide)
  target_link_libraries(lowtide_command PRIVATE lowtide lowtide_common)

  # The tests build this against an installed copy. Here it gets flags for editors and clang-tidy.
  add_executable(example_train EXCLUDE_FROM_ALL examples/cpp/train.cc)
  target_link_libraries(example_train PRIVATE lowtide)

  if(LOWTIDE_PYTHON)
    include(cmake/PythonPackage.cmake)
  endif()
  include(cmake/Install.cmake)
endif()

# `cmake --build build --target bench_NAME` builds bench/NAME.cc; `benchmarks` builds all.
add_custom_target(benchmarks)
file(GLOB benchmarks CONFIGURE_DEPENDS bench/*.cc)
if(NOT LOWTIDE_TORCH)
  list(FILTER benchmarks INCLUDE REGEX "/planner[^/]*$")
endif()
foreach(source IN LISTS benchmarks)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${source})
  add_dependencies(benchmarks bench_${name})
  if(name MATCHES "^planner")
    target_sources(bench_${name} PRIVATE tests/planner/synthetic.cc)
    target_link_libraries(bench_${name} PRIVATE lowtide_planner)
  else()
    target_link_libraries(bench_${name} PRIVATE lowtide lowtide_common)
  endif()
endforeach()

if(LOWTIDE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
