find_package(GTest REQUIRED)
include(GoogleTest)

# One program for each folder of *.cc files.
function(lowtide_test name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cc)
  if(sources)
    add_executable(${name}_test ${sources})
    target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
    target_compile_definitions(${name}_test PRIVATE TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
    add_test(NAME ${name} COMMAND ${name}_test)
  endif()
endfunction()

lowtide_test(graph lowtide_graph)
lowtide_test(planner lowtide_planner)
lowtide_test(report lowtide_report)
