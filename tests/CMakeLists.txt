plait_require(GTest libgtest-dev)
plait_require(rapidcheck librapidcheck-dev)

# Tests are built for quick compiling: the code that must be fast is in the library.
add_library(plait_testing OBJECT main.cc)
target_include_directories(plait_testing PUBLIC .)
target_link_libraries(plait_testing PUBLIC plait_internal GTest::gmock rapidcheck hwy::hwy)
target_compile_options(plait_testing PUBLIC -O1 -Wno-dangling-else)

foreach(area base tensor transport mesh collective sim)
  file(GLOB sources CONFIGURE_DEPENDS ${area}/*.cc)
  add_executable(${area}_test ${sources})
  target_link_libraries(${area}_test PRIVATE plait_testing)
  add_test(NAME ${area} COMMAND ${area}_test --gtest_brief=1)
  set_tests_properties(${area} PROPERTIES TIMEOUT 1800 ENVIRONMENT RC_PARAMS=seed=1)
endforeach()

target_compile_options(sim_test PRIVATE $<$<CONFIG:Release>:-O2>)

add_executable(example_all_reduce ../examples/all_reduce.cc)
target_link_libraries(example_all_reduce PRIVATE plait::core)
add_test(NAME example COMMAND plait_cli run -n 3 -- $<TARGET_FILE:example_all_reduce>)
set_tests_properties(example PROPERTIES TIMEOUT 120
                     PASS_REGULAR_EXPRESSION "rank 2. mean 1, highest rank 2, step size 0.25"
                     FAIL_REGULAR_EXPRESSION "plait run:")

add_subdirectory(fuzz)
