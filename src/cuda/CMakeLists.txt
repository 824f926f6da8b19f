# plait_cuda holds CUDA's runtime, and so needs only a driver. plait_core loads it at first use.

add_library(plait_cuda_kernels OBJECT launch.cu)
target_include_directories(plait_cuda_kernels PRIVATE .. ../../include)
# Without fused multiply-adds, the results are the host's.
target_compile_options(plait_cuda_kernels PRIVATE -fmad=false --expt-relaxed-constexpr
                       -Xfatbin=-compress-all)

add_library(plait_cuda_host OBJECT gpu.cc memory.cc runtime.cc watcher.cc)
target_include_directories(plait_cuda_host PRIVATE .. ../../include)
target_include_directories(plait_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(plait_cuda_host PRIVATE fmt::fmt)
target_compile_options(plait_cuda_host PRIVATE ${PLAIT_WARNINGS})
set_target_properties(plait_cuda_kernels plait_cuda_host PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_library(plait_cuda MODULE $<TARGET_OBJECTS:plait_cuda_kernels> $<TARGET_OBJECTS:plait_cuda_host>)
target_link_libraries(plait_cuda PRIVATE plait::core fmt::fmt CUDA::cudart_static)
# PyTorch has a CUDA runtime of its own, and the two must not bind to each other.
target_link_options(plait_cuda PRIVATE -Wl,--exclude-libs,ALL -Wl,-Bsymbolic-functions)
set_target_properties(plait_cuda PROPERTIES INSTALL_RPATH "$ORIGIN" LINKER_LANGUAGE CXX
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS plait_cuda LIBRARY DESTINATION lib)
