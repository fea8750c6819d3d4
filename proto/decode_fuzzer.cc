// Feeds tensor and chunk decoding with what a client could send. The input is RunStreamRequest
// messages, each after one byte that gives its length.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <span>
#include <string>

#include "absl/strings/ascii.h"
#include "proto/convert.h"

namespace halfpipe {
namespace {

constexpr int64_t kMostAssembledBytes = 1 << 16;

void Require(bool condition) {
  if (!condition) std::abort();
}

void CheckError(const absl::Status& status) {
  if (status.ok()) return;
  Require(absl::IsInvalidArgument(status) || absl::IsOutOfRange(status));
  Require(status.message().size() <= 2048);
  Require(std::ranges::all_of(status.message(), absl::ascii_isprint));
}

void CheckRoundTrip(const Tensor& tensor) {
  constexpr int64_t kBytesPerChunk = 24;  // a whole number of elements of any type
  ChunkAssembler assembler("x", *Tensor::Allocate(tensor.type()));
  for (int64_t done = 0; done < tensor.bytes(); done += kBytesPerChunk) {
    v1::Chunk chunk;
    chunk.set_offset(assembler.arrived());
    chunk.set_data(tensor.data() + done, std::min(kBytesPerChunk, tensor.bytes() - done));
    Require(assembler.Add(chunk).ok());
  }
  Require(assembler.CheckComplete().ok());
  Require(std::equal(tensor.data(), tensor.data() + tensor.bytes(), assembler.tensor().data()));
  v1::Tensor message;
  CheckError(EncodeTensor("x", tensor, Encoding::kValues, message));
}

class Upload {
 public:
  void Start(const v1::RunRequest& request) {
    for (const auto& [name, message] : request.inputs()) {
      const absl::StatusOr<Tensor> tensor = DecodeTensor(name, message);
      CheckError(tensor.status());
      if (tensor.ok()) CheckRoundTrip(*tensor);
      const absl::StatusOr<TensorType> type = DecodeType(name, message);
      if (type.ok() && type->bytes() <= kMostAssembledBytes) {
        assemblers_.try_emplace(name, name, *Tensor::Allocate(*type));
      }
    }
  }

  void Add(const v1::Chunk& chunk) {
    const auto found = assemblers_.find(chunk.name());
    if (found == assemblers_.end()) return CheckError(UnexpectedChunkError(chunk));
    ChunkAssembler& assembler = found->second;
    const int64_t before = assembler.arrived();
    const absl::Status status = assembler.Add(chunk);
    CheckError(status);
    CheckError(assembler.CheckComplete());
    Require(status.ok() || assembler.arrived() == before);
    Require(assembler.arrived() <= assembler.tensor().elements());
  }

 private:
  std::map<std::string, ChunkAssembler> assemblers_;
};

}  // namespace
}  // namespace halfpipe

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  halfpipe::Upload upload;
  for (std::span<const uint8_t> rest(data, size); !rest.empty();) {
    const size_t length = std::min<size_t>(rest[0], rest.size() - 1);
    halfpipe::v1::RunStreamRequest request;
    if (!request.ParseFromArray(rest.data() + 1, static_cast<int>(length))) break;
    if (request.has_start()) upload.Start(request.start());
    if (request.has_chunk()) upload.Add(request.chunk());
    rest = rest.subspan(1 + length);
  }
  return 0;
}
