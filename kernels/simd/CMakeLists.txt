find_package(hwy REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(sleef REQUIRED IMPORTED_TARGET sleef)

halfpipe_library(simd
  SOURCES convert.cc lanes/byte_kernels.cc
          lanes/column_kernels.cc lanes/float_kernels.cc lanes/integer_kernels.cc
          lanes/lane_kernels.cc lanes/lookup_kernels.cc lanes/reduce_kernels.cc lanes/run_kernel.cc
          conv/widen_planes.cc conv/window_product.cc
          matmul/group_kernels.cc matmul/matrix.cc matmul/microkernel.cc
          pool/pool.cc scan/scan.cc
          matmul/pair_matrix.cc matmul/strided_product.cc matmul/subnormal_kernels.cc
          matmul/widen_matrix.cc non_temporal.cc processor.cc attention/online_softmax.cc
          rank/across_lanes.cc rank/contains.cc rank/select.cc rank/sort.cc rank/stable_sort.cc
          strided_copy.cc
  PUBLIC halfpipe_ops hwy::hwy
  PRIVATE PkgConfig::sleef)
# Highway includes each source again for every instruction set.
set_target_properties(halfpipe_simd PROPERTIES UNITY_BUILD OFF)
# Leaves SSE4, AVX2, AVX-512, NEON and the baseline.
set(disabled HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)
if(HALFPIPE_SANITIZE STREQUAL "thread")
  # A race does not depend on the width of the vectors.
  string(APPEND disabled |HWY_SSE4|HWY_AVX3)
elseif(HALFPIPE_SANITIZE)
  # The same code runs on wider vectors, which overrun a buffer first.
  string(APPEND disabled |HWY_SSE4)
endif()
target_compile_definitions(halfpipe_simd PUBLIC "HWY_DISABLED_TARGETS=(${disabled})")
if(HALFPIPE_SANITIZE MATCHES "address")
  # Guarding the scope of every inlined vector triples the time to compile. UBSan's checks of
  # pointers add a third, and AddressSanitizer catches a bad one anyway.
  target_compile_options(halfpipe_simd PRIVATE -fno-sanitize-address-use-after-scope
                         -fno-sanitize=null,object-size,pointer-overflow,vptr)
endif()
halfpipe_vectorize(lanes/integer_kernels.cc rank/stable_sort.cc scan/scan.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(extensions avx avx512f)
  set(widths 32 64)
  foreach(extension bytes IN ZIP_LISTS extensions widths)
    add_library(halfpipe_calls_${extension} OBJECT lanes/vector_calls.cc)
    target_include_directories(halfpipe_calls_${extension} PRIVATE ${PROJECT_SOURCE_DIR})
    target_compile_options(halfpipe_calls_${extension} PRIVATE -m${extension} -DHP_VECTOR_BYTES=${bytes})
    target_sources(halfpipe_simd PRIVATE $<TARGET_OBJECTS:halfpipe_calls_${extension}>)
  endforeach()
endif()

halfpipe_test(simd
  SOURCES convert_test.cc lanes/accuracy_test.cc lanes/lane_kernels_test.cc lanes/reduce_kernels_test.cc
          matmul/pair_matrix_test.cc matmul/subnormal_kernels_test.cc rank/keys_test.cc
          rank/stable_sort_test.cc strided_copy_test.cc
  DEPS halfpipe_simd)
