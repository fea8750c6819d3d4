cmake_minimum_required(VERSION 3.25)
project(Halfpipe VERSION 0.1.0 LANGUAGES C CXX)

option(HALFPIPE_BUILD_SERVER "Build the server and its kernels" ${PROJECT_IS_TOP_LEVEL})
option(HALFPIPE_BUILD_RPC "Build the parts that need gRPC" ON)
option(HALFPIPE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(HALFPIPE_WARNINGS_AS_ERRORS "Fail on any compiler warning" OFF)
set(HALFPIPE_SANITIZE "" CACHE STRING "The value of -fsanitize=, if any")

include(cmake/targets.cmake)

find_package(absl REQUIRED)
find_package(Threads REQUIRED)

# A folder may use only those listed before it.
set(folders kernels/tensor)
if(HALFPIPE_BUILD_SERVER)
  list(APPEND folders kernels/ops kernels/simd kernels/program kernels/plan kernels/device
       kernels/cpu kernels/cuda)
endif()
if(HALFPIPE_BUILD_RPC)
  list(APPEND folders proto client)
endif()
if(HALFPIPE_BUILD_SERVER)
  list(APPEND folders server)
endif()
if(HALFPIPE_BUILD_SERVER AND HALFPIPE_BUILD_RPC)
  list(APPEND folders examples bench tests)
endif()
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
if(HALFPIPE_BUILD_TESTS AND HALFPIPE_BUILD_SERVER AND HALFPIPE_BUILD_RPC)
  include(cmake/fuzz.cmake)
endif()

include(cmake/package.cmake)
