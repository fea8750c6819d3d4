#include "kernels/tensor/file/fuzzing.h"
#include "kernels/tensor/file/zip.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  halfpipe::FuzzReader(halfpipe::ParseNpz, {data, size}, halfpipe::kMaxDeflateRatio);
  return 0;
}
