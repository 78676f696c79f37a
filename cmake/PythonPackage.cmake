# Builds the Python package in <build>/python, which PYTHONPATH can name.

find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND OR NOT EXISTS "${TORCH_ROOT}/lib/libtorch_python.so")
  if(SKBUILD)
    message(FATAL_ERROR "Lowtide needs torch, and Python's headers. A Python from conda or uv has "
                        "them; for a distribution's, install python3-dev.")
  endif()
  message(STATUS "Python's headers or torch's Python library are missing: no Python package")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/lowtide)

# pybind11 is the copy among torch's headers: tensors cross only between equal versions of it.
file(GLOB sources CONFIGURE_DEPENDS python/*.cc)
Python_add_library(lowtide_python MODULE WITH_SOABI ${sources})
set_target_properties(lowtide_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)
target_link_libraries(lowtide_python PRIVATE
  lowtide lowtide_common ${TORCH_ROOT}/lib/libtorch_python.so)
target_precompile_headers(lowtide_python REUSE_FROM lowtide_runtime)
target_compile_definitions(lowtide_python PRIVATE
  $<TARGET_PROPERTY:lowtide::cuda,INTERFACE_COMPILE_DEFINITIONS>)

# torch.__version__, without the seconds that importing torch takes.
file(STRINGS ${TORCH_ROOT}/version.py line REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" TORCH_VERSION "${line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_ROOT}/version.py)
file(CONFIGURE OUTPUT ${package}/_build.py CONTENT [[
"""What this copy of Lowtide was built for."""

VERSION = "@PROJECT_VERSION@"
TORCH_VERSION = "@TORCH_VERSION@"
]])

# Links, so that an edit to a Python file needs no build.
file(GLOB links ${package}/*)
foreach(link IN LISTS links)
  if(IS_SYMLINK ${link})
    file(REMOVE ${link})
  endif()
endforeach()
file(GLOB files CONFIGURE_DEPENDS python/lowtide/*.py python/lowtide/*.pyi python/lowtide/py.typed)
foreach(file IN LISTS files)
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()
