# `cmake --install` gives the command, the library, its header and the CMake package. A wheel has
# the same layout inside site-packages/lowtide, with the Python module in place of the command.

include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(prefix lowtide/)
  # The torch of the build may be a temporary one, so the wheel names the one installed beside it.
  set(installed_torch_root ../../../../torch)
  cmake_path(GET TORCH_ROOT PARENT_PATH site)
  string(REPLACE "${site}/" "$ORIGIN/../../" cudart_dir "${LOWTIDE_CUDART_DIR}")
  set_target_properties(lowtide PROPERTIES
    INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib;${cudart_dir}")
  set_target_properties(lowtide_python PROPERTIES
    INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
  install(TARGETS lowtide_python DESTINATION lowtide)
  install(FILES ${PROJECT_BINARY_DIR}/python/lowtide/_build.py DESTINATION lowtide)
  # Each of these begins with its library's licence. Abseil's is Lowtide's own.
  foreach(notice CLI/CLI.hpp csv/LICENSE nlohmann/LICENSE zlib/zlib.h)
    cmake_path(GET notice PARENT_PATH library)
    install(FILES ${LOWTIDE_LIBRARIES}/${notice} DESTINATION lowtide/licenses/${library})
  endforeach()
else()
  set(prefix "")
  set(installed_torch_root ${TORCH_ROOT})
  # Named outright, as the link path leaves out a torch that lies inside the source folder.
  set(search_path "$ORIGIN/../lib" ${TORCH_ROOT}/lib ${LOWTIDE_CUDART_DIR})
  set_target_properties(lowtide lowtide_command PROPERTIES
    INSTALL_RPATH "${search_path}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS lowtide_command DESTINATION bin)
endif()

install(TARGETS lowtide EXPORT lowtideTargets
        LIBRARY DESTINATION ${prefix}lib INCLUDES DESTINATION ${prefix}include)
install(DIRECTORY include/lowtide DESTINATION ${prefix}include)

configure_file(cmake/lowtideConfig.cmake.in package/lowtideConfig.cmake @ONLY)
write_basic_package_version_file(package/lowtideConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT lowtideTargets NAMESPACE lowtide:: DESTINATION ${prefix}lib/cmake/lowtide)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${prefix}lib/cmake/lowtide)
install(FILES cmake/LibTorch.cmake DESTINATION ${prefix}lib/cmake/lowtide)
