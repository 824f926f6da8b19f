find_package(PkgConfig REQUIRED)
pkg_check_modules(grpc QUIET IMPORTED_TARGET grpc++ protobuf)
find_program(PROTOC protoc)
find_program(GRPC_PLUGIN grpc_cpp_plugin)
if(NOT grpc_FOUND OR NOT PROTOC OR NOT GRPC_PLUGIN)
  message(FATAL_ERROR "gRPC is missing. On Debian or Ubuntu: apt-get install libgrpc++-dev "
                      "libprotobuf-dev protobuf-compiler protobuf-compiler-grpc")
endif()

set(made ${CMAKE_CURRENT_BINARY_DIR}/plait/worker)
add_custom_command(
  OUTPUT ${made}.pb.cc ${made}.pb.h ${made}.grpc.pb.cc ${made}.grpc.pb.h
  COMMAND ${PROTOC} -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=${GRPC_PLUGIN} plait/worker.proto
  DEPENDS plait/worker.proto)
add_library(plait_proto OBJECT ${made}.pb.cc ${made}.grpc.pb.cc)
set_target_properties(plait_proto PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                      UNITY_BUILD OFF)
target_include_directories(plait_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(plait_proto PUBLIC PkgConfig::grpc)
target_compile_options(plait_proto PRIVATE $<$<CONFIG:Release>:-O2>)

install(DIRECTORY plait DESTINATION proto)
