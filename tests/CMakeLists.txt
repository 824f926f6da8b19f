plait_require(GTest libgtest-dev)
plait_require(rapidcheck librapidcheck-dev)

# plait_core with nothing hidden.
add_library(plait_whole SHARED)
target_link_libraries(plait_whole PUBLIC plait_internal Threads::Threads PRIVATE plait_objects)
target_link_options(plait_whole PRIVATE -Wl,-Bsymbolic-functions)
set_target_properties(plait_whole PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      INTERPROCEDURAL_OPTIMIZATION_RELEASE ${can_inline_across_files})

# Tests are built for quick compiling: the code that must be fast is in the library.
add_library(plait_testing OBJECT main.cc)
target_include_directories(plait_testing PUBLIC .)
target_link_libraries(plait_testing PUBLIC plait_whole GTest::gmock rapidcheck hwy::hwy)
target_compile_options(plait_testing PUBLIC -O1 -Wno-dangling-else)

foreach(area base tensor transport node collective calls rendezvous graph remote sim)
  file(GLOB sources CONFIGURE_DEPENDS ${area}/*.cc)
  add_executable(${area}_test ${sources})
  target_link_libraries(${area}_test PRIVATE plait_testing)
  add_test(NAME ${area} COMMAND ${area}_test --gtest_brief=1)
  set_tests_properties(${area} PROPERTIES TIMEOUT 1800 ENVIRONMENT RC_PARAMS=seed=1)
endforeach()

target_compile_definitions(node_test PRIVATE ${PLAIT_HWLOC})
target_compile_options(sim_test PRIVATE $<$<CONFIG:Release>:-O2>)

add_subdirectory(device)
add_subdirectory(fuzz)
if(NOT PLAIT_RPC)
  return()
endif()

add_executable(example_all_reduce ../examples/all_reduce.cc)
target_link_libraries(example_all_reduce PRIVATE plait::core)
add_test(NAME example COMMAND plait_cli run -n 3 -- $<TARGET_FILE:example_all_reduce>)
set_tests_properties(example PROPERTIES TIMEOUT 120
                     PASS_REGULAR_EXPRESSION "rank 2. mean 1, highest rank 2, step size 0.25"
                     FAIL_REGULAR_EXPRESSION "plait run:")

add_executable(example_remote ../examples/remote.cc)
target_link_libraries(example_remote PRIVATE plait::rpc)
add_dependencies(example_remote plait_cli)
add_test(NAME example_remote COMMAND example_remote)
# Debian's gRPC is not instrumented, so the sanitizers would misjudge it.
if(PLAIT_SANITIZE)
  set_tests_properties(example_remote PROPERTIES DISABLED ON)
endif()
set_tests_properties(example_remote PROPERTIES TIMEOUT 120 PASS_REGULAR_EXPRESSION
                     "task:1/device:CPU:0: 2047\n/job:ps/task:0/device:CPU:0: 4083\ngather .*remote.cc:[0-9]+, failed")

# The Python tests compile these against the installed package. Here they are listed for the linter.
add_library(plugins OBJECT EXCLUDE_FROM_ALL ../examples/plugin.cc python/testing_ops.cc)
set_target_properties(plugins PROPERTIES UNITY_BUILD OFF)
target_link_libraries(plugins PRIVATE plait::core)

add_executable(remote_chain EXCLUDE_FROM_ALL ../bench/remote_chain.cc)
target_link_libraries(remote_chain PRIVATE plait::rpc fmt::fmt)

add_executable(sim_scale EXCLUDE_FROM_ALL ../bench/sim_scale.cc sim/cluster.cc sim/measure.cc
               sim/runtime.cc sim/world.cc)
target_include_directories(sim_scale PRIVATE .)
target_link_libraries(sim_scale PRIVATE plait_whole)
