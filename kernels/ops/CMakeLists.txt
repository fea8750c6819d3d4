halfpipe_library(ops
  SOURCES definitions.cc evaluate.cc rounded_table.cc
  PUBLIC halfpipe_tensor absl::int128)

if(HALFPIPE_BUILD_TESTS)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(mpfr REQUIRED IMPORTED_TARGET mpfr)
endif()
halfpipe_test(ops SOURCES evaluate_test.cc rounded_table_test.cc DEPS halfpipe_ops PkgConfig::mpfr)
