add_library(test_device STATIC test_device.cc)
target_include_directories(test_device PUBLIC .. ../../src ../../include)
target_link_libraries(test_device PUBLIC GTest::gmock fmt::fmt)
target_compile_options(test_device PUBLIC ${PLAIT_WARNINGS} -O1 -Wno-dangling-else -fPIC)

add_library(device_suite OBJECT bench.cc collectives_test.cc commands_test.cc main.cc workers_test.cc)
target_link_libraries(device_suite PUBLIC test_device)

# It has all of Plait inside, so that it can be copied to a machine that has a GPU.
add_executable(device_test)
target_link_libraries(device_test PRIVATE device_suite plait_objects)
set_target_properties(device_test PROPERTIES BUILD_RPATH "$ORIGIN"
                      INTERPROCEDURAL_OPTIMIZATION_RELEASE ${can_inline_across_files})
add_test(NAME device COMMAND device_test --gtest_brief=1)
set_tests_properties(device PROPERTIES TIMEOUT 900)

if(TARGET plait_cuda)
  target_link_libraries(device_test PRIVATE plait_cuda_host plait_cuda_kernels CUDA::cudart_static)
  target_link_options(device_test PRIVATE -Wl,--export-dynamic-symbol=PlaitGpusV1)
  set_target_properties(device_test PROPERTIES LINKER_LANGUAGE CXX)

  # A process that has loaded this has one GPU.
  add_library(mock_cuda SHARED mock_cuda.cc)
  target_compile_options(mock_cuda PRIVATE -ffp-contract=off)
  target_link_libraries(mock_cuda PRIVATE test_device plait_cuda_host plait_whole)
  # PyTorch must not take it for its own CUDA.
  file(CONFIGURE OUTPUT mock.map CONTENT "{ local: cuda*; };")
  target_link_options(mock_cuda PRIVATE -Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/mock.map)

  add_executable(mock_cuda_test)
  target_link_libraries(mock_cuda_test PRIVATE device_suite plait_whole -Wl,--no-as-needed mock_cuda)
  add_test(NAME mock_cuda COMMAND mock_cuda_test --gtest_brief=1 --gtest_filter=*/cuda:*Gpus.*)
  add_test(NAME mock_cuda_without_pools
           COMMAND mock_cuda_test --gtest_brief=1 --gtest_filter=Commands.*/cuda:*Benchmark*/cuda:Gpus.*)
  set_tests_properties(mock_cuda_without_pools PROPERTIES ENVIRONMENT MOCK_CUDA_WITHOUT_POOLS=1)
  set_tests_properties(mock_cuda mock_cuda_without_pools PROPERTIES TIMEOUT 900
                       FAIL_REGULAR_EXPRESSION "SKIPPED;Failure")
endif()
