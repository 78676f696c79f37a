# Defines lowtide_libraries: Abseil, zlib, nlohmann's JSON, csv-parser and CLI11, built from source
# and linked in. Sets LOWTIDE_LIBRARIES to their folder, which has uPlot too.

set(LOWTIDE_LIBRARIES ${PROJECT_SOURCE_DIR}/third_party) # A source package carries them.
if(NOT EXISTS ${LOWTIDE_LIBRARIES})
  set(LOWTIDE_LIBRARIES ${PROJECT_BINARY_DIR}/third_party)
  set(fetch ${CMAKE_CURRENT_LIST_DIR}/fetch_libraries.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${fetch})
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} ${fetch} ${LOWTIDE_LIBRARIES} RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} could not download Lowtide's libraries with pip. "
                        "Without pip or a network, build from Lowtide's source package.")
  endif()
endif()

block()
  # Each folder is compiled as one file, but for those files whose private names clash.
  foreach(folder base container crc debugging hash numeric profiling status strings synchronization time)
    file(GLOB_RECURSE files RELATIVE ${LOWTIDE_LIBRARIES} ${LOWTIDE_LIBRARIES}/absl/${folder}/*.cc)
    list(FILTER files EXCLUDE REGEX "test|bench|fuzz|matcher|print_hash|_win\\.|/hashtable\\.|/profile_")
    list(TRANSFORM files PREPEND ${LOWTIDE_LIBRARIES}/)
    list(APPEND sources ${files})
    list(FILTER files EXCLUDE REGEX "/(poison|utf8_for_code_point|numbers|time_zone_posix|time)\\.cc$")
    set_source_files_properties(${files} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  file(GLOB zlib ${LOWTIDE_LIBRARIES}/zlib/*.c)
  file(GLOB_RECURSE csv ${LOWTIDE_LIBRARIES}/csv/*.cpp)
  set_source_files_properties(${csv} PROPERTIES UNITY_GROUP csv)
  add_library(lowtide_libraries STATIC ${sources} ${zlib} ${csv})
  set_target_properties(lowtide_libraries PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_include_directories(lowtide_libraries SYSTEM PUBLIC
    ${LOWTIDE_LIBRARIES} ${LOWTIDE_LIBRARIES}/zlib ${LOWTIDE_LIBRARIES}/csv)
  target_compile_definitions(lowtide_libraries PUBLIC CSV_ENABLE_THREADS=0)
  target_compile_options(lowtide_libraries PRIVATE -w)

  # Other packages in the process bring copies of their own, which must not stand in for these.
  set_source_files_properties(${zlib} PROPERTIES COMPILE_OPTIONS "-fvisibility=hidden;-DHAVE_UNISTD_H")
  file(STRINGS ${LOWTIDE_LIBRARIES}/absl/base/options.h release REGEX "^#define .*_NAMESPACE_NAME ")
  string(REGEX MATCH "[^ ]+$" release "${release}")
  target_compile_definitions(lowtide_libraries PUBLIC ${release}=in_lowtide)
endblock()
