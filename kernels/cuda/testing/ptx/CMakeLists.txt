# The interpreter checks the kernels' accesses itself, and the tests spend most of their time in it.
# So every build optimizes it, and none instruments it.
add_library(halfpipe_ptx STATIC
  async_ops.cc
  collective_ops.cc
  conversion_ops.cc
  data_ops.cc
  float_ops.cc
  integer_ops.cc
  machine.cc
  matrix_ops.cc
  memory_ops.cc
  parser.cc
  shared_memory.cc
  statement.cc
  tokens.cc)
target_compile_options(halfpipe_ptx PRIVATE -O2 -fno-sanitize=all)
target_include_directories(halfpipe_ptx PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(halfpipe_ptx PUBLIC absl::statusor PRIVATE absl::strings halfpipe_half)
