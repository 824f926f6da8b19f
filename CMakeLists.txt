cmake_minimum_required(VERSION 3.22)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(plait VERSION ${version} LANGUAGES CXX)

option(PLAIT_RPC "Build plait::rpc and the command-line tool, which need gRPC" ON)
option(PLAIT_PYTHON "Build the Python extension" OFF)
option(PLAIT_TESTS "Build the tests and examples" OFF)
option(PLAIT_CUDA "Build the CUDA device, if there is an nvcc of CUDA 12.5 or later" ON)
set(PLAIT_SANITIZE "" CACHE STRING "A list for -fsanitize=, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Most of the time for a file goes into the standard headers, so a folder is compiled as one.
option(CMAKE_UNITY_BUILD "Compile the files of each folder joined" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# Designated initialisers leave fields at their defaults on purpose.
set(PLAIT_WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(PLAIT_SANITIZE)
  add_compile_options(-fsanitize=${PLAIT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${PLAIT_SANITIZE})
  # ThreadSanitizer does not model fences, and no fence here publishes data.
  list(APPEND PLAIT_WARNINGS $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()

macro(plait_require package debian_name)
  find_package(${package} QUIET)
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR "${package} is missing. On Debian or Ubuntu: apt-get install ${debian_name}")
  endif()
endmacro()

include(cmake/exports.cmake)

find_package(Threads REQUIRED)
plait_require(fmt libfmt-dev)
plait_require(spdlog libspdlog-dev)
plait_require(hwy libhwy-dev)
plait_require(OpenSSL libssl-dev)
plait_require(Eigen3 libeigen3-dev)
plait_require(nlohmann_json nlohmann-json3-dev)
plait_require(absl libabsl-dev)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "xxHash is missing. On Debian or Ubuntu: apt-get install libxxhash-dev")
endif()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER core_sources EXCLUDE REGEX "/src/(cuda|remote/grpc)/[^/]*$")
# UCX, PMIx and hwloc are optional, and are loaded only when they are used.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
find_path(PMIX_INCLUDE_DIR pmix.h PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/pmix2/include)
find_path(HWLOC_INCLUDE_DIR hwloc.h)
if(NOT UCX_INCLUDE_DIR)
  list(FILTER core_sources EXCLUDE REGEX "/ucx/(engine|library).cc$")
endif()
# They make the library, and are also linked for the tests.
add_library(plait_objects OBJECT ${core_sources})
set_target_properties(plait_objects PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source ${core_sources})
  string(REGEX REPLACE ".*/src/(remote/)?([a-z_]+)/.*" "\\2" folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
# Highway compiles these once for each instruction set, by including them again.
set_source_files_properties(src/kernels/gemm.cc src/tensor/compress.cc src/tensor/copy.cc
                            src/tensor/reduce.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(UCX_INCLUDE_DIR)
  target_include_directories(plait_objects SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
  set_source_files_properties(src/transport/ucx/link.cc PROPERTIES COMPILE_DEFINITIONS PLAIT_HAS_UCX)
endif()
if(HWLOC_INCLUDE_DIR AND NOT CMAKE_CROSSCOMPILING)
  target_include_directories(plait_objects SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
  set(PLAIT_HWLOC PLAIT_HAS_HWLOC)
  target_compile_definitions(plait_objects PRIVATE ${PLAIT_HWLOC})
endif()
if(PMIX_INCLUDE_DIR)
  target_include_directories(plait_objects SYSTEM PRIVATE ${PMIX_INCLUDE_DIR})
endif()
target_include_directories(plait_objects PRIVATE include src)
target_link_libraries(plait_objects PRIVATE Threads::Threads fmt::fmt spdlog::spdlog hwy::hwy
                      OpenSSL::SSL Eigen3::Eigen nlohmann_json::nlohmann_json absl::flat_hash_map absl::flat_hash_set)
target_include_directories(plait_objects SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# Eigen's quick square root is wrong for infinity and for the smallest numbers.
target_compile_definitions(plait_objects PRIVATE EIGEN_FAST_MATH=0)
# Fused multiply-adds would make results depend on the instruction set. Calls inside the library
# bind to it directly, which a small collective feels. A square root that sets errno is not vectorised.
target_compile_options(plait_objects PRIVATE ${PLAIT_WARNINGS} -ffp-contract=off
                       -fno-semantic-interposition -fno-math-errno)

add_library(plait_core SHARED)
add_library(plait::core ALIAS plait_core)
target_include_directories(plait_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(plait_core PUBLIC cxx_std_20)
target_link_libraries(plait_core PUBLIC Threads::Threads PRIVATE $<BUILD_INTERFACE:plait_objects>)
target_link_options(plait_core PRIVATE -Wl,-Bsymbolic-functions)
plait_export(plait_core ${PLAIT_CORE_PUBLIC} ${PLAIT_CORE_FOR_OWN_PARTS})
include(CheckIPOSupported)
check_ipo_supported(RESULT can_inline_across_files)
set_target_properties(plait_objects plait_core PROPERTIES POSITION_INDEPENDENT_CODE ON
                      INTERPROCEDURAL_OPTIMIZATION_RELEASE ${can_inline_across_files})
set_source_files_properties(src/base/version.cc PROPERTIES
                            COMPILE_DEFINITIONS PLAIT_VERSION="${PROJECT_VERSION}")

if(PLAIT_CUDA AND NOT PLAIT_SANITIZE)
  include(CheckLanguage)
  check_language(CUDA)
  find_package(CUDAToolkit 12.5 QUIET)
endif()
if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND)
  # Later GPUs compile the last one's PTX when they first use it.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90 CACHE STRING "The GPUs to compile kernels for")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2 on.
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  add_subdirectory(src/cuda)
else()
  message(STATUS "Building without CUDA")
endif()

# For the programs of this project, which also use what is not public.
add_library(plait_internal INTERFACE)
target_include_directories(plait_internal INTERFACE include src)
target_link_libraries(plait_internal INTERFACE fmt::fmt)
target_compile_options(plait_internal INTERFACE ${PLAIT_WARNINGS})

if(PLAIT_RPC)
  plait_require(CLI11 libcli11-dev)
  add_subdirectory(proto)
  file(GLOB rpc_sources CONFIGURE_DEPENDS src/remote/grpc/*.cc)
  add_library(plait_rpc SHARED ${rpc_sources})
  add_library(plait::rpc ALIAS plait_rpc)
  target_include_directories(plait_rpc PRIVATE src)
  target_link_libraries(plait_rpc PUBLIC plait::core PRIVATE $<BUILD_INTERFACE:plait_proto>
                        fmt::fmt OpenSSL::Crypto)
  target_compile_options(plait_rpc PRIVATE ${PLAIT_WARNINGS} -fno-semantic-interposition)
  target_link_options(plait_rpc PRIVATE -Wl,-Bsymbolic-functions)
  plait_export(plait_rpc ${PLAIT_RPC_PUBLIC})
  set_target_properties(plait_rpc PROPERTIES INSTALL_RPATH "$ORIGIN" EXPORT_NAME rpc)

  file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cc)
  add_executable(plait_cli ${cli_sources})
  set_target_properties(plait_cli PROPERTIES OUTPUT_NAME plait INSTALL_RPATH "$ORIGIN/../lib")
  target_link_libraries(plait_cli PRIVATE plait_internal plait::rpc CLI11::CLI11
                        nlohmann_json::nlohmann_json)
  if(TARGET plait_cuda)
    add_dependencies(plait_cli plait_cuda)
  endif()

  plait_install(plait_rpc)
  install(TARGETS plait_cli RUNTIME DESTINATION bin)
elseif(PLAIT_PYTHON)
  message(FATAL_ERROR "The Python extension needs PLAIT_RPC=ON")
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(plaitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
set_target_properties(plait_core PROPERTIES EXPORT_NAME core)
plait_install(plait_core)
install(DIRECTORY include/plait DESTINATION include)
install(EXPORT plait NAMESPACE plait:: FILE plaitTargets.cmake DESTINATION lib/cmake/plait)
install(FILES cmake/plaitConfig.cmake ${PROJECT_BINARY_DIR}/plaitConfigVersion.cmake
        DESTINATION lib/cmake/plait)
install(FILES LICENSE DESTINATION share/doc/plait)

if(PLAIT_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(PLAIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
