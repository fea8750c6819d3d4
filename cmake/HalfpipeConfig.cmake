# find_package(Halfpipe) defines Halfpipe::client, Halfpipe::tensor and Halfpipe::half.
# COMPONENTS simd adds Halfpipe::simd, which needs Highway and SLEEF.

include(CMakeFindDependencyMacro)
find_dependency(absl)
find_dependency(Threads)
find_dependency(OpenSSL)
find_dependency(PkgConfig)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  # Debian ships no package configuration for Protocol Buffers.
  find_dependency(Protobuf MODULE)
endif()
find_dependency(gRPC CONFIG)
include(${CMAKE_CURRENT_LIST_DIR}/sdk.cmake)

foreach(halfpipe_component IN LISTS Halfpipe_FIND_COMPONENTS)
  if(halfpipe_component STREQUAL "simd" AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/simd.cmake)
    find_dependency(hwy)
    pkg_check_modules(sleef REQUIRED IMPORTED_TARGET sleef)
    include(${CMAKE_CURRENT_LIST_DIR}/simd.cmake)
    set(Halfpipe_simd_FOUND TRUE)
  elseif(Halfpipe_FIND_REQUIRED_${halfpipe_component})
    set(Halfpipe_FOUND FALSE)
    set(Halfpipe_NOT_FOUND_MESSAGE "This Halfpipe has no component ${halfpipe_component}")
  endif()
endforeach()
