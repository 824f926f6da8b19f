find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
set(joined ${CMAKE_UNITY_BUILD})
set(CMAKE_UNITY_BUILD OFF)  # For nanobind's own library.
nanobind_add_module(plait_python NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
set_target_properties(plait_python PROPERTIES OUTPUT_NAME _core INSTALL_RPATH "$ORIGIN/lib"
                      UNITY_BUILD ${joined})
# It alone sees the library's inner headers, whose names clash with those of the others.
set_source_files_properties(agent.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(plait_python PRIVATE plait::core fmt::fmt)
target_include_directories(plait_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(plait_python PRIVATE ${PLAIT_WARNINGS})
target_compile_definitions(plait_python PRIVATE
                           PLAIT_RPC_LIBRARY="libplait_rpc.so.${PLAIT_SOVERSION}")
install(TARGETS plait_python LIBRARY DESTINATION .)

# Python reads it only beside the package.
install(FILES ../plait-as-gloo.pth DESTINATION ..)

# The source of the parts for PyTorch, which is compiled for a release that has none prebuilt.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/torch/ DESTINATION torch/adapter)
