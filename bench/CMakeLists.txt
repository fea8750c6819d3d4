add_subdirectory(gpu)

# The programs of bench/run. The timer makes its jobs as the tests do.
if(HALFPIPE_BUILD_TESTS)
  add_executable(bench-timer limits.cc timer.cc)
  target_link_libraries(bench-timer PRIVATE halfpipe_cpu halfpipe_simd halfpipe_runtime_testing)
endif()

add_executable(bench-wire wire.cc)
target_link_libraries(bench-wire PRIVATE halfpipe_client halfpipe_proto absl::flags absl::flags_parse)
