// Usage: job ADDRESS
#include <array>
#include <iostream>

#include "halfpipe/client.h"
#include "halfpipe/half.h"

int Fail(const absl::Status& status) {
  std::cerr << status << '\n';
  return 1;
}

int main(int argc, char** argv) {
  using halfpipe::DType;
  using halfpipe::Tensor;
  if (argc != 2) return Fail(absl::InvalidArgumentError("usage: job ADDRESS"));
  const auto client = halfpipe::Client::Connect(argv[1]);
  if (!client.ok()) return Fail(client.status());

  const Tensor w = *Tensor::FromValues({DType::kF16, {2, 2}}, std::array{1.0, 2.0, 3.0, 4.0});
  const Tensor x = *Tensor::FromValues({DType::kF16, {1, 2}}, std::array{0.5, 1.0});
  if (const absl::Status stored = client->Put("w", w); !stored.ok()) return Fail(stored);
  const auto outputs = client->Run("y = relu(x @ w.T)", {{"x", x}});
  if (!outputs.ok()) return Fail(outputs.status());
  for (const halfpipe::Half y : outputs->at("y").view<halfpipe::Half>()) std::cout << y << '\n';
}
