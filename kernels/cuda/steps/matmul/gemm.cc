#include "kernels/cuda/steps/matmul/gemm.h"

#include <bit>
#include <limits>
#include <utility>

#include "kernels/base/check.h"

namespace halfpipe::cuda {
namespace {

cudaDataType TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kBf16:
      return CUDA_R_16BF;
    case DType::kF32:
      return CUDA_R_32F;
    case DType::kI32:
    case DType::kI64:
    case DType::kBool:
      break;
  }
  HP_UNREACHABLE();
}

// The alignment of every column of every matrix in the batch. Unless told, cuBLASLt assumes 256
// bytes.
uint32_t AlignmentOf(const Gemm::Matrix& matrix) {
  const auto strides = static_cast<uint64_t>(matrix.layout.leading | matrix.batch_stride);
  return uint32_t{1} << std::countr_zero(matrix.address | strides * SizeOf(matrix.dtype) | 256);
}

uint32_t OperationOf(const Gemm::Matrix& matrix) {
  return matrix.layout.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// Builds the descriptors of one call. After a failure it does nothing more.
class CublasCall {
 public:
  CublasCall(const LaunchContext& launch, const Gemm& gemm)
      : launch_(launch), driver_(launch.gpu.context().driver()), gemm_(gemm) {}
  CublasCall(const CublasCall&) = delete;
  CublasCall& operator=(const CublasCall&) = delete;

  ~CublasCall() {
    if (preference_ != nullptr) driver_.cublasLtMatmulPreferenceDestroy(preference_);
    for (cublasLtMatrixLayout_t layout : {a_, b_, d_}) {
      if (layout != nullptr) driver_.cublasLtMatrixLayoutDestroy(layout);
    }
    if (operation_ != nullptr) driver_.cublasLtMatmulDescDestroy(operation_);
  }

  cublasStatus_t Run() {
    Do(driver_.cublasLtMatmulDescCreate, &operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    Set(driver_.cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSA,
        OperationOf(gemm_.a));
    Set(driver_.cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSB,
        OperationOf(gemm_.b));
    Describe(a_, gemm_.a, gemm_.m, gemm_.k);
    Describe(b_, gemm_.b, gemm_.k, gemm_.n);
    Describe(d_, gemm_.d, gemm_.m, gemm_.n);
    StatePreferences();

    // cuBLASLt caches these answers itself.
    cublasLtMatmulHeuristicResult_t best = {};
    int found = 0;
    Do(driver_.cublasLtMatmulAlgoGetHeuristic, launch_.gpu.cublas(), operation_, a_, b_, d_, d_,
       preference_, 1, &best, &found);
    if (status_ == CUBLAS_STATUS_SUCCESS) {
      status_ = found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : best.state;
    }

    const float alpha = 1;
    const float beta = gemm_.add_to_d ? 1 : 0;
    const DeviceMemory& workspace = launch_.stream.workspace();
    void* d = std::bit_cast<void*>(gemm_.d.address);
    Do(driver_.cublasLtMatmul, launch_.gpu.cublas(), operation_, &alpha,
       std::bit_cast<void*>(gemm_.a.address), a_, std::bit_cast<void*>(gemm_.b.address), b_, &beta,
       d, d_, d, d_, &best.algo, std::bit_cast<void*>(workspace.address()), workspace.bytes(),
       launch_.stream.handle());
    return status_;
  }

 private:
  template <typename Function, typename... Arguments>
  void Do(Function function, Arguments... arguments) {
    if (status_ == CUBLAS_STATUS_SUCCESS) status_ = function(arguments...);
  }

  // The value's type must be as wide as the attribute's.
  template <typename Function, typename Handle, typename Attribute, typename T>
  void Set(Function function, Handle handle, Attribute attribute, T value) {
    Do(function, handle, attribute, &value, sizeof value);
  }

  void Describe(cublasLtMatrixLayout_t& layout, const Gemm::Matrix& matrix, int64_t rows,
                int64_t columns) {
    if (matrix.layout.transposed) std::swap(rows, columns);
    Do(driver_.cublasLtMatrixLayoutCreate, &layout, TypeOf(matrix.dtype), rows, columns,
       matrix.layout.leading);
    if (gemm_.batches == 1) return;
    Set(driver_.cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(gemm_.batches));
    Set(driver_.cublasLtMatrixLayoutSetAttribute, layout,
        CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }

  void StatePreferences() {
    Do(driver_.cublasLtMatmulPreferenceCreate, &preference_);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      Set(driver_.cublasLtMatmulPreferenceSetAttribute, preference_, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, launch_.stream.workspace().bytes());
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(gemm_.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(gemm_.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(gemm_.d));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentOf(gemm_.d));
    // The other schemes add the parts of a split K in the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_IMPL_MASK,
           ~uint64_t{CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32 |
                     CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F});
  }

  const LaunchContext& launch_;
  const Driver& driver_;
  const Gemm& gemm_;
  cublasStatus_t status_ = CUBLAS_STATUS_SUCCESS;
  cublasLtMatmulDesc_t operation_ = nullptr;
  cublasLtMatrixLayout_t a_ = nullptr;
  cublasLtMatrixLayout_t b_ = nullptr;
  cublasLtMatrixLayout_t d_ = nullptr;
  cublasLtMatmulPreference_t preference_ = nullptr;
};

}  // namespace

// The stride of an axis of size 1 means nothing.
std::optional<MatrixLayout> ColumnMajorLayout(int64_t rows, int64_t columns, int64_t row_stride,
                                              int64_t column_stride) {
  if (rows > 1 && row_stride != 1) return std::nullopt;
  const int64_t leading = columns > 1 ? column_stride : rows;
  if (leading < rows || leading > std::numeric_limits<int32_t>::max()) return std::nullopt;
  return MatrixLayout{.transposed = false, .leading = leading};
}

std::optional<MatrixLayout> AnyLayout(int64_t rows, int64_t columns, int64_t row_stride,
                                      int64_t column_stride) {
  const auto plain = ColumnMajorLayout(rows, columns, row_stride, column_stride);
  // NOLINTNEXTLINE(readability-suspicious-call-argument): this is the transpose.
  const auto flipped = ColumnMajorLayout(columns, rows, column_stride, row_stride);
  // A vector fits both ways, and loads faster along its length.
  if (!flipped || (plain && plain->leading >= flipped->leading)) return plain;
  return MatrixLayout{.transposed = true, .leading = flipped->leading};
}

absl::Status LaunchGemm(const LaunchContext& launch, const Gemm& gemm) {
  return ToStatus(launch.gpu.context().driver(), CublasCall(launch, gemm).Run(),
                  "a matrix product");
}

}  // namespace halfpipe::cuda
