#include <algorithm>
#include <string>

#include "client/cli/text/csv_reader.h"
#include "client/cli/text/testing.h"
#include "kernels/tensor/file/fuzzing.h"

namespace halfpipe::cli {
namespace {

void FuzzText(const std::string& text) {
  for (const TextOptions& options : {TextOptions{}, TextOptions{{DType::kF16}, {}, "2,1"}}) {
    const absl::StatusOr<TensorFile> file = ReadString("pipe", text, options);
    if (!file.ok()) {
      const absl::string_view message = file.status().message();
      Require(!message.empty() && message.size() <= 2048, "the message is short");
      Require(std::ranges::none_of(message, [](unsigned char c) { return c < ' '; }),
              "the message holds no control character");
      continue;
    }
    const TensorFile first{.tensors = {file->tensors[0]}};
    const std::string json = WriteString(first.tensors[0].tensor, TextFormat::kJson);
    Require(Describe(ReadString("x.json", json, {options.types})) == Describe(first),
            "what is written reads back the same");
  }
  // Without quotes, every line end is the end of a row.
  if (text.find('"') != std::string::npos) return;
  const auto source = ByteSource::Over(std::as_bytes(std::span(text)));
  const int64_t half = 1 + std::ssize(text) / 2;
  Require(Describe(ReadCsv(*source, 0, {})) == Describe(ReadCsv(*source, 0, {.block_bytes = half})),
          "a table does not depend on where its blocks end");
}

}  // namespace
}  // namespace halfpipe::cli

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  halfpipe::cli::FuzzText({data, data + size});
  return 0;
}
