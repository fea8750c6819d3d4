// Where a command's tensors go: to stdout, or to the file of --out.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/text/writer.h"
#include "halfpipe/client.h"

namespace halfpipe::cli {

class Destination {
 public:
  // From the flags --out and --format. Refuses a file that could not be written.
  static absl::StatusOr<Destination> Choose(const std::string& path, const std::string& format);

  // Whether it is a .npz or .safetensors file, which keeps names.
  bool is_checkpoint() const;
  // Whether Check() accepts any tensors at all.
  bool takes_anything() const { return path_.empty() && !is_table(); }

  // Finds, before any work is done, what would keep such tensors from being delivered.
  absl::Status Check(std::span<const TensorInfo> tensors) const;
  absl::Status Deliver(const std::map<std::string, Tensor>& tensors) const;

 private:
  bool is_table() const { return text_ && text_ != TextFormat::kJson; }
  absl::Status Print(const std::map<std::string, Tensor>& tensors) const;
  absl::Status Save(const std::map<std::string, Tensor>& tensors) const;

  // Empty for stdout.
  std::string path_;
  // Without it, a file is binary, and stdout gets NumPy's layout.
  std::optional<TextFormat> text_;
};

// As "y: f16[2, 3]", on stdout.
void PrintType(const std::string& name, const TensorType& type);

}  // namespace halfpipe::cli
