# find_package(plait) gives plait::core, and plait::rpc if that was built. Neither needs the headers
# of any other package. Ask for COMPONENTS rpc to insist on the second.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/plaitTargets.cmake)

foreach(component IN LISTS plait_FIND_COMPONENTS)
  if(TARGET plait::${component})
    set(plait_${component}_FOUND TRUE)
  elseif(plait_FIND_REQUIRED_${component})
    set(plait_FOUND FALSE)
    set(plait_NOT_FOUND_MESSAGE "This Plait has no plait::${component}. It always has core, and rpc "
                                "unless it was built with -DPLAIT_RPC=OFF.")
  endif()
endforeach()
