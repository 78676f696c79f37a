find_package(GTest REQUIRED)
include(GoogleTest)

# One program for each folder of *.cc files.
function(lowtide_test name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cc)
  if(sources)
    add_executable(${name}_test ${sources})
    target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
    target_compile_definitions(${name}_test PRIVATE TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
    target_precompile_headers(${name}_test REUSE_FROM ${precompiled})
    add_test(NAME ${name} COMMAND ${name}_test)
  endif()
endfunction()

add_compile_options(-fPIC) # As the precompiled headers have it.
set(precompiled lowtide_base)
lowtide_test(base lowtide_base)
lowtide_test(graph lowtide_graph)
lowtide_test(planner lowtide_report)
lowtide_test(partition lowtide_planner)
lowtide_test(advice lowtide_report)
target_sources(advice_test PRIVATE planner/synthetic.cc)
lowtide_test(cost lowtide_predict)
lowtide_test(report lowtide_report)

if(LOWTIDE_TORCH)
  set(precompiled lowtide_runtime)
  # The objects are named because some only register with the dispatcher, and a linker takes from a
  # static library just what is referred to.
  set(runtime $<FILTER:$<TARGET_OBJECTS:lowtide_runtime>,INCLUDE,\\.o$>)
  lowtide_test(runtime lowtide_govern ${runtime})
  lowtide_test(profiler lowtide_govern ${runtime})
endif()

if(LOWTIDE_CUDART_DIR)
  file(GLOB sources CONFIGURE_DEPENDS mock_gpu/*.cc)
  add_library(mock_gpu SHARED ${sources})
  set_target_properties(mock_gpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock_gpu)
  target_include_directories(mock_gpu PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(mock_gpu SYSTEM PRIVATE
    $<TARGET_PROPERTY:lowtide::cuda,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_options(mock_gpu PRIVATE
    $<TARGET_PROPERTY:lowtide_common,INTERFACE_COMPILE_OPTIONS>)
  add_test(NAME pinned COMMAND ${PROJECT_SOURCE_DIR}/scripts/mock-gpu $<TARGET_FILE:runtime_test>
           --gtest_filter=Pinned*)
  set_tests_properties(pinned PROPERTIES ENVIRONMENT LOWTIDE_BUILD=${PROJECT_BINARY_DIR}
                       FAIL_REGULAR_EXPRESSION SKIPPED)
endif()
