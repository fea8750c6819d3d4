halfpipe_library(cpu
  SOURCES batch_product.cc cpu_device.cc cpu_runner.cc crosswise.cc dot_products.cc gemm.cc
          long_row_kernel.cc lowering.cc product_kernel.cc product_tiles.cc ranking.cc registers.cc
          running_ranking.cc sorting_ranking.cc tape_kernel.cc tape_machine.cc tape_program.cc
          thin_product.cc walk.cc
  PUBLIC halfpipe_device
  PRIVATE halfpipe_simd)
set_source_files_properties(walk.cc PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

halfpipe_test(cpu
  SOURCES cpu_device_test.cc $<TARGET_OBJECTS:halfpipe_device_suite>
  DEPS halfpipe_cpu halfpipe_device_testing halfpipe_simd)
halfpipe_test(cpu_guard
  SOURCES guard_test.cc $<TARGET_OBJECTS:halfpipe_guard_suite>
  DEPS halfpipe_cpu)
