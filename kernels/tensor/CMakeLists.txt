find_package(nlohmann_json 3.11 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto GLOBAL)
# Debian's CMake configuration for libzip fails unless its command-line tools are installed too.
find_package(PkgConfig REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET GLOBAL libzip>=1.7)

halfpipe_library(tensor
  SOURCES dtype.cc interleaving.cc memory.cc non_finite.cc tensor.cc
          file/byte_source.cc file/checkpoint_folder.cc file/descriptor.cc file/json.cc file/npy.cc
          file/npz.cc file/output_file.cc file/safetensors.cc file/stored_tensor.cc
          file/tensor_file.cc file/zip.cc
  PUBLIC absl::inlined_vector absl::status absl::statusor absl::strings Threads::Threads
  PRIVATE absl::function_ref PkgConfig::libzip $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# GCC vectorizes the loops that convert and count only at this level.
set_source_files_properties(file/stored_tensor.cc non_finite.cc PROPERTIES
                            COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

halfpipe_library(content_name
  SOURCES content_name.cc
  PUBLIC halfpipe_tensor
  PRIVATE OpenSSL::Crypto absl::strings)

halfpipe_test(tensor
  SOURCES half_test.cc tensor_test.cc file/npz_test.cc file/tensor_file_test.cc
  DEPS halfpipe_tensor PkgConfig::libzip)
