cmake_minimum_required(VERSION 3.25)
project(lowtide VERSION 0.1.0 LANGUAGES CXX)

option(LOWTIDE_TORCH "Build the parts that need LibTorch" ON)
option(LOWTIDE_TESTS "Build the C++ tests" OFF)
option(LOWTIDE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(absl REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

add_library(lowtide_common INTERFACE)
target_include_directories(lowtide_common INTERFACE . include)
target_compile_options(lowtide_common INTERFACE
  -Wall -Wextra -fno-semantic-interposition $<$<BOOL:${LOWTIDE_WERROR}>:-Werror>)
target_link_libraries(lowtide_common INTERFACE
  absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::inlined_vector absl::status
  absl::statusor absl::str_format absl::strings nlohmann_json::nlohmann_json)

# Each folder is one static library, so a test links only what it tests.
function(lowtide_part name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  add_library(lowtide_${name} STATIC ${sources})
  target_link_libraries(lowtide_${name} PUBLIC lowtide_common ${ARGN})
endfunction()

foreach(part graph planner report)
  file(GLOB has_sources ${part}/*.cc)
  if(NOT has_sources)
    add_library(lowtide_${part} INTERFACE)
    target_link_libraries(lowtide_${part} INTERFACE lowtide_common)
  elseif(part STREQUAL "graph")
    lowtide_part(graph)
  elseif(part STREQUAL "planner")
    lowtide_part(planner lowtide_graph)
  else()
    lowtide_part(report lowtide_planner)
  endif()
endforeach()

if(LOWTIDE_TORCH)
  include(cmake/LibTorch.cmake)
endif()

if(LOWTIDE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
