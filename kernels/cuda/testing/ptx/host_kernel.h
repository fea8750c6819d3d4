// For the translator's own tests: runs PTX on vectors, with no driver.
#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "halfpipe/half.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/driver/compiler.h"
#include "kernels/cuda/driver/context.h"
#include "kernels/cuda/testing/fake_cuda.h"
#include "kernels/cuda/testing/ptx/ptx.h"

namespace halfpipe::cuda::ptx {

// The arguments of a kernel, and the memory that they let it reach.
class HostLaunch {
 public:
  template <typename T>
  HostLaunch& Value(const T& value) {
    const auto* bytes = reinterpret_cast<const std::byte*>(&value);
    arguments_.emplace_back(bytes, bytes + sizeof value);
    return *this;
  }

  template <typename T>
  HostLaunch& Pointer(std::vector<T>& values) {
    return Value(Expose(values));
  }

  // A map of a matrix of 16-bit elements, from the fake driver. Sizes give the columns first.
  HostLaunch& MatrixMap(std::vector<uint16_t>& matrix, cuuint64_t columns,
                        std::array<cuuint32_t, 2> box, int swizzle) {
    const auto context = Context::Open(fake::FakeDriver(), 0, [] { return false; }).value();
    const Context::Scope scope(*context);
    const std::array<cuuint64_t, 2> sizes = {columns, matrix.size() / columns};
    const cuuint64_t stride = columns * sizeof(uint16_t);
    const std::array<cuuint32_t, 2> steps = {1, 1};
    alignas(128) CUtensorMap map = {};
    context->driver().cuTensorMapEncodeTiled(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, Expose(matrix), sizes.data(), &stride, box.data(),
        steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, static_cast<CUtensorMapSwizzle>(swizzle),
        CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return Value(map);
  }

  // Parameters past the last argument are zero.
  absl::Status Run(std::string_view text, Launch launch) {
    HP_ASSIGN_OR_RETURN(const auto program, Translate(text));
    std::vector<std::byte> bytes;
    auto argument = arguments_.begin();
    for (const Range& range : SignatureOf(*program).parameters) {
      bytes.resize(range.end);
      if (argument == arguments_.end()) continue;
      if (argument->size() != range.end - range.begin)
        return absl::AbortedError("a wrong argument");
      std::ranges::copy(*argument++, &bytes[range.begin]);
    }
    std::ranges::sort(memory_, {}, &Range::begin);
    launch.parameters = bytes;
    launch.memory = memory_;
    return ptx::Run(*program, launch, conflicts_);
  }

  const BankConflicts& conflicts() const { return conflicts_; }

 private:
  template <typename T>
  T* Expose(std::vector<T>& values) {
    const auto begin = reinterpret_cast<uint64_t>(values.data());
    memory_.push_back({begin, begin + values.size() * sizeof(T)});
    return values.data();
  }

  std::vector<std::vector<std::byte>> arguments_;
  std::vector<Range> memory_;
  BankConflicts conflicts_;
};

// The PTX of CUDA C++ source.
inline std::string CompileToPtx(const std::string& source, int architecture) {
  const auto cubin = Compiler(fake::FakeDriver(), 0).Compile(source, architecture).value();
  return cubin->image.substr(0, cubin->image.find('\0'));
}

// c[m, n] = a[m, k] * b[k, n], of integers so small that every order of summing gives the same.
struct ExactProduct {
  ExactProduct(int m, int n, int k, bool is_bf16, bool a_transposed, bool b_transposed)
      : a(size_t{1} * m * k), b(size_t{1} * k * n), c(size_t{1} * m * n) {
    std::mt19937 random(1);
    const auto fill = [&](std::vector<uint16_t>& bits) {
      std::vector<int> values(bits.size());
      for (size_t i = 0; i < bits.size(); ++i) {
        values[i] = static_cast<int>(random() % 17) - 8;
        bits[i] = is_bf16 ? BFloat16(values[i]).bits() : Half(values[i]).bits();
      }
      return values;
    };
    const std::vector<int> x = fill(a);
    const std::vector<int> y = fill(b);
    for (int i = 0; i < m * n; ++i) {
      const int* left = x.data() + (a_transposed ? i / n : i / n * k);
      const int* right = y.data() + (b_transposed ? i % n * k : i % n);
      int sum = 0;
      for (int j = 0; j < k; ++j)
        sum += left[a_transposed ? j * m : j] * right[b_transposed ? j : j * n];
      c[i] = static_cast<float>(sum);
    }
  }

  std::vector<uint16_t> a;
  std::vector<uint16_t> b;
  std::vector<float> c;
};

}  // namespace halfpipe::cuda::ptx
