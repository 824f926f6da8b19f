# What the shared libraries export, as names in the namespace plait: functions, and classes with all
# their members. Everything else stays inside, where the linker is free to inline or drop it.

set(PLAIT_CORE_PUBLIC
  Accelerator Attributes Called CancellationScope Cluster ClusterSpec Combine CopyAsync CountGpus Dims
  Function GraphBuilder Group Handle Init InitDevices Join MakeMemoryStore Name OnGpuShortage OpenGpu
  ParseAlgorithm ParseCompression ParseDType ParseReduceOp Rejoin Spec Status Supports Symbol Tensor
  Version Lookup NamedVariable ParseOptimizer Table TableBatch Update internal::FutureState)
# For plait_rpc, plait_cuda, the command-line tool and the Python extension.
set(PLAIT_CORE_FOR_OWN_PARTS
  AffinityMask CheckBatch CheckUcx AskForStatus CountElements CpuQuota DeviceName Doorbell
  EventLoop Fd Hex IsLoopback ListenOnFreePort LogEnabled LogLine Lower OutwardHost ParseBytes
  ParseSeconds Placement Reactor::Turn SetLogLevel Settings SharedPort SimdLevel SocketAddress Split
  StartThread SuggestNearest SystemClock SystemError SystemRandom TcpAddress Tls::Verify
  ReleaseCachedGpuMemory ToTimespec Trim Value fork_depth
  calls::Agent calls::Buffer calls::Card calls::Directory calls::Dispatcher::Next
  eager::Address eager::Context::End eager::Context::Take eager::Context::TakeNoMore eager::Driver
  eager::MakeBrokenPipe eager::Queue::Flush eager::Violation eager::Worker::Accept
  eager::Worker::KeepAlive
  eager::Worker::Stats eager::Worker::Stop eager::WorkerHost kernels::Python kernels::SetPython
  rendezvous::PeerPool::Admit)
set(PLAIT_RPC_PUBLIC AskWorker Connect Server StartLocalCluster)

# It rises when a program that was compiled with earlier headers must be compiled again.
set(PLAIT_SOVERSION 3)

# plait_export(TARGET NAME...). Functions with C linkage that begin with plait_ are exported too.
function(plait_export target)
  set(patterns "plait_*;\n")
  if(PLAIT_SANITIZE)
    string(APPEND patterns "_ZTIN5plait*;\n")  # UBSan checks each object's type where it is used.
  endif()
  foreach(name ${ARGN})
    string(REPLACE "::" ";" parts "plait::${name}")
    set(mangled "")
    foreach(part ${parts})
      string(LENGTH ${part} length)
      string(APPEND mangled ${length}${part})
    endforeach()
    string(APPEND patterns "_ZN${mangled}*; _ZNK${mangled}*; _ZT[VIS]N${mangled}E;\n")
  endforeach()
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{\nglobal:\n${patterns}local: *;\n};\n")
  target_link_options(${target} PRIVATE -Wl,--version-script=${script})
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${script} SOVERSION ${PLAIT_SOVERSION})
endfunction()

# A wheel has no symbolic links, so there the name without a version is a linker script.
function(plait_install target)
  if(NOT SKBUILD)
    install(TARGETS ${target} EXPORT plait LIBRARY DESTINATION lib INCLUDES DESTINATION include)
    return()
  endif()
  install(TARGETS ${target} EXPORT plait LIBRARY DESTINATION lib NAMELINK_SKIP
          INCLUDES DESTINATION include)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/scripts/lib${target}.so)
  file(CONFIGURE OUTPUT ${script} CONTENT "INPUT(lib${target}.so.${PLAIT_SOVERSION})\n")
  install(FILES ${script} DESTINATION lib)
endfunction()
