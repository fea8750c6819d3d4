# The headers need no library of their own.
halfpipe_test(base SOURCES base_test.cc range_allocator_test.cc DEPS absl::strings)
if(HALFPIPE_BUILD_TESTS)
  target_include_directories(base_test PRIVATE ${PROJECT_SOURCE_DIR})
endif()
