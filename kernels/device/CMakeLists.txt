halfpipe_library(device
  SOURCES device.cc execution.cc outbox.cc run.cc value.cc
  PUBLIC halfpipe_plan
  PRIVATE absl::strings)

if(HALFPIPE_BUILD_TESTS)
  halfpipe_library(device_testing
    SOURCES testing/jobs.cc
    PUBLIC halfpipe_device halfpipe_program_testing GTest::gmock)
  # Programs take its objects, as nothing refers to a test and a linker would leave it out.
  halfpipe_library(device_suite SOURCES testing/device_suite.cc PUBLIC halfpipe_device_testing)
  target_compile_options(halfpipe_device_suite PRIVATE -O0)
  halfpipe_library(guard_suite
    SOURCES testing/guard_suite.cc testing/heap_counter.cc testing/long_compiles.cc
    PUBLIC halfpipe_device GTest::gtest)
  target_compile_options(halfpipe_guard_suite PRIVATE -O0)
endif()
