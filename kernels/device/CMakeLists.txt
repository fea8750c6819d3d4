halfpipe_library(device
  SOURCES device.cc execution.cc outbox.cc run.cc value.cc
  PUBLIC halfpipe_plan
  PRIVATE absl::strings)

if(HALFPIPE_BUILD_TESTS)
  halfpipe_library(device_testing
    SOURCES testing/device_suite.cc testing/jobs.cc
    PUBLIC halfpipe_device halfpipe_program_testing GTest::gmock)
  set_source_files_properties(testing/device_suite.cc PROPERTIES COMPILE_OPTIONS -O0)
endif()
