# A separate project that uses Halfpipe. scripts/check-packages builds it.
cmake_minimum_required(VERSION 3.25)
project(Consumer LANGUAGES CXX)

if(HALFPIPE_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(Halfpipe GIT_REPOSITORY ${HALFPIPE_GIT_URL} GIT_TAG ${HALFPIPE_GIT_TAG})
  FetchContent_MakeAvailable(Halfpipe)
else()
  find_package(Halfpipe 0.1 REQUIRED COMPONENTS simd)
  add_executable(convert convert.cc)
  target_link_libraries(convert PRIVATE Halfpipe::simd)
endif()

add_executable(job job.cc)
target_link_libraries(job PRIVATE Halfpipe::client)
