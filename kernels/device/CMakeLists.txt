halfpipe_library(device
  SOURCES device.cc execution.cc outbox.cc run.cc value.cc
  PUBLIC halfpipe_plan
  PRIVATE absl::strings)

if(HALFPIPE_BUILD_TESTS)
  halfpipe_library(device_testing
    SOURCES testing/jobs.cc
    PUBLIC halfpipe_device halfpipe_program_testing GTest::gmock)
  halfpipe_suite(device_suite SOURCES testing/device_suite.cc PUBLIC halfpipe_device_testing)
  halfpipe_suite(guard_suite
    SOURCES testing/guard_suite.cc testing/heap_counter.cc testing/long_compiles.cc
    PUBLIC halfpipe_device GTest::gtest)
endif()
