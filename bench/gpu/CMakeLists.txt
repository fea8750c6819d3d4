# The programs of scripts/gpu-bundle.
if(NOT TARGET halfpipe_cuda_suite)
  return()
endif()

add_executable(gpu-suite attention_suite.cc
                         layout_suite.cc
                         suite.cc
                         $<TARGET_OBJECTS:halfpipe_device_suite>
                         $<TARGET_OBJECTS:halfpipe_cuda_suite>)
target_link_libraries(gpu-suite PRIVATE halfpipe_cuda_suite halfpipe_cpu GTest::gtest_main)

add_executable(gpu-timer timer.cc timer_case.cc)
target_link_libraries(gpu-timer PRIVATE halfpipe_cuda_suite halfpipe_cpu absl::flags absl::flags_parse
                                        absl::str_format)
