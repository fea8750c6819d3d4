halfpipe_library(runtime
  SOURCES cohort.cc device.cc execution.cc meeting.cc outbox.cc outputs.cc run.cc
          storage.cc tensor_handle.cc weight_read.cc
  PUBLIC halfpipe_plan
  PRIVATE absl::strings)

if(HALFPIPE_BUILD_TESTS)
  halfpipe_library(runtime_testing
    SOURCES testing/concat_cases.cc testing/conv_cases.cc testing/jobs.cc
    PUBLIC halfpipe_runtime halfpipe_language_testing GTest::gmock)
  halfpipe_suite(device_suite
    SOURCES testing/attention_suite.cc testing/cohort_suite.cc testing/concat_suite.cc
            testing/byte_suite.cc testing/conv_suite.cc
            testing/device_suite.cc testing/frugal_suite.cc testing/gather_suite.cc
            testing/profile_suite.cc
            testing/scatter_suite.cc
            testing/sort_suite.cc
            testing/pool_suite.cc testing/resize_suite.cc testing/scan_suite.cc
    PUBLIC halfpipe_runtime_testing)
  halfpipe_suite(guard_suite
    SOURCES testing/guard_suite.cc testing/heap_counter.cc testing/long_compiles.cc
    PUBLIC halfpipe_runtime GTest::gtest)
endif()
