#include "kernels/tensor/file/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  halfpipe::FuzzReader(halfpipe::ParseNpy, {data, size});
  return 0;
}
