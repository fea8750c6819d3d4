find_package(hwy REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(sleef REQUIRED IMPORTED_TARGET sleef)

halfpipe_library(simd
  SOURCES convert.cc float_kernels.cc integer_kernels.cc lane_kernels.cc microkernel.cc
          reduce_kernels.cc widen_matrix.cc
  PUBLIC halfpipe_ops hwy::hwy
  PRIVATE PkgConfig::sleef)
# Leaves SSE4, AVX2, AVX-512, NEON and the baseline.
target_compile_definitions(halfpipe_simd PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
set_source_files_properties(integer_kernels.cc PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

halfpipe_test(simd
  SOURCES convert_test.cc lane_kernels_test.cc reduce_kernels_test.cc
  DEPS halfpipe_simd)
