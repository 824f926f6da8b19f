# One libFuzzer target for each parser of what another process sends.
file(GLOB simulator CONFIGURE_DEPENDS ../sim/world.cc ../sim/runtime.cc ../sim/cluster.cc
     ../sim/fleet.cc)
add_library(plait_fuzzing OBJECT intruder.cc ${simulator})
target_include_directories(plait_fuzzing PUBLIC ..)
target_link_libraries(plait_fuzzing PUBLIC plait_whole)
file(GLOB targets CONFIGURE_DEPENDS *_fuzzer.cc)
if(PLAIT_RPC)
  target_sources(plait_fuzzing PRIVATE ../../src/remote/grpc/request_codec.cc
                 ../../src/remote/grpc/reply_codec.cc)
  target_link_libraries(plait_fuzzing PUBLIC plait_proto)
else()
  list(FILTER targets EXCLUDE REGEX "(request|reply)_fuzzer")
endif()

# Without libFuzzer they are not built, and only listed for the linter.
if(NOT PLAIT_SANITIZE MATCHES fuzzer)
  target_sources(plait_fuzzing PRIVATE ${targets})
  set_target_properties(plait_fuzzing PROPERTIES EXCLUDE_FROM_ALL ON UNITY_BUILD OFF)
  return()
endif()
add_custom_target(fuzzers)
foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE plait_fuzzing plait_proto)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
endforeach()
