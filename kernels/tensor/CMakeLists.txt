halfpipe_library(tensor
  SOURCES dtype.cc memory.cc tensor.cc
  PUBLIC absl::inlined_vector absl::status absl::statusor absl::strings Threads::Threads)
