# Only the toolkit's headers are used here. Its libraries are loaded at run time.
# Or CMake 3.25.1, which Debian 12 has, fails on a toolkit without nvToolsExt.
set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
find_package(CUDAToolkit 12 QUIET)
option(HALFPIPE_CUDA "Build the CUDA device" ${CUDAToolkit_FOUND})

if(NOT HALFPIPE_CUDA)
  halfpipe_library(cuda SOURCES tuning_without.cc without_toolkit.cc PUBLIC halfpipe_runtime)
  halfpipe_test(cuda SOURCES without_toolkit_test.cc)
  return()
endif()
if(NOT CUDAToolkit_FOUND)
  message(FATAL_ERROR "HALFPIPE_CUDA needs the CUDA toolkit, version 12 or later")
endif()

# NVRTC reads these from memory, so the server needs no source tree.
set(embedded_headers "")
file(GLOB_RECURSE gpu_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/kernels kernel/*.h)
foreach(header ops/bodies.h ops/float_bodies-inl.h ops/key_set.h ${gpu_headers})
  set(path ${PROJECT_SOURCE_DIR}/kernels/${header})
  file(READ ${path} text)
  string(APPEND embedded_headers "\n{\"kernels/${header}\", R\"header(${text})header\"},")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endforeach()
configure_file(codegen/kernel_headers.cc.in kernel_headers.cc @ONLY)

halfpipe_library(cuda
  SOURCES codegen/kernel_source.cc
          driver/compiler.cc
          driver/context.cc
          driver/copy_cache.cc
          driver/driver.cc
          driver/gpu.cc
          driver/graph_cache.cc
          driver/kernel_folder.cc
          driver/kernel_loader.cc
          driver/replay_cache.cc
          driver/stream.cc
          estimate.cc
          gpu_device.cc
          kernel_wait.cc
          lowering.cc
          runner/flight.cc
          runner/gpu_runner.cc
          runner/input_copies.cc
          runner/job_layout.cc
          runner/job_memory.cc
          runner/joint_flight.cc
          runner/profiling.cc
          self_check.cc
          steps/attention/attention_step.cc
          steps/attention/flash_attention.cc
          steps/attention/flash_tiling.cc
          steps/attention/softmax_tapes.cc
          steps/conv_step.cc
          steps/crossing.cc
          steps/epilogue_kernel.cc
          steps/fused_kernel.cc
          steps/launch.cc
          steps/pool_step.cc
          steps/scan_step.cc
          steps/matmul/faster_route.cc
          steps/matmul/gemm.cc
          steps/matmul/joint_product.cc
          steps/matmul/multiplier.cc
          steps/matmul/product_scheme.cc
          steps/matmul/product_step.cc
          steps/matmul/row_stack.cc
          steps/matmul/sibling_products.cc
          steps/rank/row_sorter.cc
          steps/rank/running_top_k.cc
          steps/rank/sort_step.cc
          steps/rank/top_k_step.cc
          steps/rank/selection.cc
          steps/scatter_step.cc
          steps/spread.cc
          steps/tape_step.cc
           
          tuning_without.cc
          ${CMAKE_CURRENT_BINARY_DIR}/kernel_headers.cc
  PUBLIC halfpipe_runtime
  PRIVATE OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_include_directories(halfpipe_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})

if(NOT HALFPIPE_BUILD_TESTS)
  return()
endif()

add_subdirectory(testing/ptx)
halfpipe_library(cuda_testing
  SOURCES testing/fake_cublas.cc
          testing/fake_driver.cc
          testing/fake_graphs.cc
          testing/fake_kernels.cc
          testing/fake_nvrtc.cc
          testing/fake_state.cc
  PUBLIC halfpipe_cuda halfpipe_ptx GTest::gtest)

halfpipe_suite(cuda_suite
  SOURCES testing/crossing_suite.cc
          testing/event_timer.cc
          testing/flash_attention_suite.cc
          testing/kernel_suite.cc
          testing/product_suite.cc
          testing/programs.cc
          testing/replay_suite.cc
          testing/selection_suite.cc
  PUBLIC halfpipe_cuda halfpipe_runtime_testing)

set(suites $<TARGET_OBJECTS:halfpipe_device_suite> $<TARGET_OBJECTS:halfpipe_cuda_suite>)

halfpipe_test(cuda
  SOURCES concat_test.cc
          driver/kernel_folder_test.cc
          driver/once_cache_test.cc
          failures_test.cc
          gpu_device_test.cc
          runner/joint_flight_test.cc
          runner/model_counts_test.cc
          runner/replay_test.cc
          self_check_test.cc
          steps/attention/attention_test.cc
          steps/attention/flash_test.cc
          steps/matmul/gemm_test.cc
          steps/rank/top_k_test.cc
          steps/matmul/product_kernels_test.cc
          steps/scan_pool_test.cc
          testing/fake_cuda_test.cc
          tuning_without_test.cc
          waiting_test.cc
          ${suites}
  DEPS halfpipe_cuda_suite halfpipe_cuda_testing halfpipe_cpu)
target_compile_definitions(cuda_test PRIVATE HP_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
halfpipe_test(cuda_ptx
  SOURCES testing/ptx/instructions_test.cc
          testing/ptx/pipelines_test.cc
          testing/triton/triton_test.cc
  DEPS halfpipe_cuda_testing)
set_source_files_properties(testing/triton/triton_test.cc PROPERTIES COMPILE_DEFINITIONS
  HP_TRITON_SCRIPT="${CMAKE_CURRENT_SOURCE_DIR}/testing/triton/products.py")
halfpipe_test(cuda_guard
  SOURCES guard_test.cc $<TARGET_OBJECTS:halfpipe_guard_suite>
  DEPS halfpipe_cuda_testing)

# The real NVRTC gains nothing from a sanitizer.
if(NOT HALFPIPE_SANITIZE)
  halfpipe_test(cuda_nvrtc
    SOURCES nvrtc_test.cc
            steps/attention/flash_machine_code_test.cc
            steps/matmul/product_code_test.cc
            testing/machine_code.cc
    DEPS halfpipe_cuda_testing halfpipe_language_testing)
  target_compile_definitions(cuda_nvrtc_test PRIVATE HP_DRIVER_STUB="${CUDA_cuda_driver_LIBRARY}")
endif()

# They all load the real NVRTC.
get_directory_property(cuda_tests TESTS)
set_tests_properties(${cuda_tests} PROPERTIES ENVIRONMENT_MODIFICATION
                     LD_LIBRARY_PATH=path_list_append:${CUDAToolkit_LIBRARY_DIR})
