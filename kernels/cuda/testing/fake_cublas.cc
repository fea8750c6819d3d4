// A fake cuBLASLt, which computes products on the host from the descriptors alone.
#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "halfpipe/half.h"
#include "kernels/cuda/testing/fake_state.h"

namespace halfpipe::cuda::fake {
namespace {

struct Handle {};

struct Operation {
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
};

struct Layout {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int32_t batches = 1;
  int64_t batch_stride = 0;

  int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  int64_t Index(int64_t batch, int64_t row, int64_t column) const {
    return batch * batch_stride + column * leading + row;
  }
  int64_t bytes() const {
    return (Index(batches - 1, rows - 1, columns - 1) + 1) * element_bytes();
  }
};

// The defaults are cuBLASLt's. The fake's "algorithm" is a copy of the preference, and is assumed
// to use every liberty that the preference allows.
struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_mask = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
  uint64_t numerics_mask = ~uint64_t{0};
  int32_t algorithm_id = 0;
};
static_assert(sizeof(Preference) <= sizeof(cublasLtMatmulAlgo_t));

template <typename T>
T& As(void* handle) {
  return *static_cast<T*>(handle);
}

cublasStatus_t Invalid(absl::string_view misuse) {
  Reject(misuse);
  return CUBLAS_STATUS_INVALID_VALUE;
}

template <typename T>
cublasStatus_t Assign(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof field) return Invalid("an attribute of the wrong size");
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T, typename Handle>
cublasStatus_t Delete(Handle handle) {
  delete &As<T>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t StatusOf(CUresult error) {
  return error == CUDA_ERROR_OUT_OF_MEMORY ? CUBLAS_STATUS_ALLOC_FAILED
                                           : CUBLAS_STATUS_EXECUTION_FAILED;
}

const char* cublasLtGetStatusName(cublasStatus_t /*status*/) { return "CUBLAS_STATUS"; }

size_t cublasLtGetVersion() {
  const MutexLock lock(SharedMutex());
  return Shared().faults.cublas_version;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  const Entry entry;
  if (entry.error() != CUDA_SUCCESS) return StatusOf(entry.error());
  entry.gpu().Create(handle, new Handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  const Entry entry(Entry::kReleasing);
  if (entry.error() != CUDA_SUCCESS) return StatusOf(entry.error());
  entry.gpu().Destroy(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return Invalid("sums that are not f32");
  *operation = reinterpret_cast<cublasLtMatmulDesc_t>(new Operation);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  auto& operation = As<Operation>(handle);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return Assign(operation.transpose_a, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return Assign(operation.transpose_b, value, bytes);
  return Invalid("an attribute that the fake does not know");
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  *layout = reinterpret_cast<cublasLtMatrixLayout_t>(
      new Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  auto& layout = As<Layout>(handle);
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return Assign(layout.batches, value, bytes);
  if (attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) {
    return Assign(layout.batch_stride, value, bytes);
  }
  return Invalid("an attribute that the fake does not know");
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  *preference = reinterpret_cast<cublasLtMatmulPreference_t>(new Preference);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  auto& preference = As<Preference>(handle);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return Assign(preference.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return Assign(preference.reduction_mask, value, bytes);
    case CUBLASLT_MATMUL_PREF_IMPL_MASK:
      return Assign(preference.numerics_mask, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return Assign(preference.alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES],
                    value, bytes);
    default:
      return Invalid("an attribute that the fake does not know");
  }
}

constexpr auto cublasLtMatmulDescDestroy = Delete<Operation, cublasLtMatmulDesc_t>;
constexpr auto cublasLtMatrixLayoutDestroy = Delete<Layout, cublasLtMatrixLayout_t>;
constexpr auto cublasLtMatmulPreferenceDestroy = Delete<Preference, cublasLtMatmulPreference_t>;

// op(X), which has `lines` rows if it is A and `lines` columns if it is B.
struct Factor {
  Layout layout;
  bool depth_is_rows;
  const void* data = nullptr;

  int64_t lines() const { return depth_is_rows ? layout.columns : layout.rows; }
  int64_t depth() const { return depth_is_rows ? layout.rows : layout.columns; }
};

struct Problem {
  Factor a;
  Factor b;
  Layout d;
};

Problem ProblemOf(void* operation, void* a, void* b, void* d) {
  return {{As<Layout>(a), As<Operation>(operation).transpose_a == CUBLAS_OP_T},
          {As<Layout>(b), As<Operation>(operation).transpose_b == CUBLAS_OP_N},
          As<Layout>(d)};
}

cublasStatus_t Validate(const Problem& problem) {
  const auto& [a, b, d] = problem;
  for (const Layout& layout : {a.layout, b.layout, d}) {
    if (layout.rows < 1 || layout.columns < 1 || layout.leading < layout.rows ||
        layout.leading > std::numeric_limits<int32_t>::max()) {
      return Invalid("a bad size or leading dimension");
    }
    if (layout.batches != d.batches || layout.batches > 65535 || layout.batch_stride < 0) {
      return Invalid("bad batches");
    }
  }
  if (d.batches > 1 && d.batch_stride == 0) return Invalid("batches that write the same place");
  if (a.lines() != d.rows || b.lines() != d.columns || a.depth() != b.depth()) {
    return Invalid("matrices that do not fit each other");
  }
  if (a.layout.type != b.layout.type || (d.type != a.layout.type && d.type != CUDA_R_32F)) {
    return Invalid("a combination of types that it does not have");
  }
  return CUBLAS_STATUS_SUCCESS;
}

int MajorArchitectureOf(const FakeGpu& gpu) {
  const int pretended = Shared().faults.cublas_architecture;
  return (pretended != 0 ? pretended : gpu.architecture()) / 10;
}

// The faults in NVIDIA's release notes.
cublasStatus_t RejectKnownFaults(const FakeGpu& gpu, const Problem& problem, int32_t algorithm_id) {
  const int major = MajorArchitectureOf(gpu);
  const bool is_unmended = algorithm_id == 66 && Shared().faults.cublas_version < 130300;
  if (is_unmended && (major == 10 || major == 11)) {
    return Invalid("algorithm 66, which can clash with another kernel over Tensor Memory");
  }
  for (const Layout& layout : {problem.a.layout, problem.b.layout, problem.d}) {
    if (is_unmended && layout.leading * layout.element_bytes() >= int64_t{1} << 31) {
      return Invalid("algorithm 66 with a leading dimension of 2^31 bytes or more");
    }
    if (major == 12 && layout.batches > 1 && layout.batch_stride == 0) {
      return Invalid("a batch stride of 0, which reads out of bounds on sm_120");
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

// From sm_90 on, algorithm 66 comes first for aligned 16-bit operands. From 64 rows on, its
// variants fill the list.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int wanted, cublasLtMatmulHeuristicResult_t* results,
    int* found) {
  const Entry entry;
  if (entry.error() != CUDA_SUCCESS) return StatusOf(entry.error());
  if (!entry.gpu().Owns(handle)) return CUBLAS_STATUS_NOT_INITIALIZED;
  const cublasStatus_t status = Validate(ProblemOf(operation, a, b, d));
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  const cudaDataType type = As<Layout>(a).type;
  if (type == CUDA_R_16BF && entry.gpu().architecture() < 80) return Invalid("bf16 before sm_80");
  *found = type != CUDA_R_32F && Shared().faults.refuses_half_products ? 0 : wanted;
  Preference chosen = As<Preference>(preference);
  const bool suits_66 = MajorArchitectureOf(entry.gpu()) >= 9 && type != CUDA_R_32F &&
                        std::ranges::min(chosen.alignments) >= 16;
  for (int i = 0; i < *found; ++i) {
    chosen.algorithm_id = suits_66 && (i == 0 || As<Layout>(d).rows >= 64) ? 66 : 21;
    results[i] = {.workspaceSize = chosen.workspace_bytes};
    std::memcpy(&results[i].algo, &chosen, sizeof chosen);
  }
  return CUBLAS_STATUS_SUCCESS;
}

Preference Unwrap(const cublasLtMatmulAlgo_t* algorithm) {
  Preference chosen;
  std::memcpy(static_cast<void*>(&chosen), algorithm, sizeof chosen);
  return chosen;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute,
                                                    void* value, size_t bytes, size_t* written) {
  if (attribute != CUBLASLT_ALGO_CONFIG_ID || bytes != sizeof(int32_t)) {
    return Invalid("an attribute that the fake does not know");
  }
  *static_cast<int32_t*>(value) = Unwrap(algorithm).algorithm_id;
  *written = bytes;
  return CUBLAS_STATUS_SUCCESS;
}

float Load(const void* data, cudaDataType type, int64_t index) {
  if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return type == CUDA_R_16F ? static_cast<float>(Half::FromBits(bits))
                            : std::bit_cast<float>(uint32_t{bits} << 16);
}

void Store(void* data, cudaDataType type, int64_t index, float value) {
  if (type == CUDA_R_32F) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        type == CUDA_R_16F ? Half(value).bits() : BFloat16(value).bits();
  }
}

// Returns one matrix of the batch as f32 [lines][depth], with each element's bits ANDed with
// `mask`, which emulates TF32.
std::vector<float> Unpack(const Factor& factor, int64_t batch, uint32_t mask) {
  std::vector<float> values;
  values.reserve(factor.lines() * factor.depth());
  for (int64_t line = 0; line < factor.lines(); ++line) {
    for (int64_t k = 0; k < factor.depth(); ++k) {
      const int64_t index = factor.depth_is_rows ? factor.layout.Index(batch, k, line)
                                                 : factor.layout.Index(batch, line, k);
      const auto bits = std::bit_cast<uint32_t>(Load(factor.data, factor.layout.type, index));
      values.push_back(std::bit_cast<float>(bits & mask));
    }
  }
  return values;
}

// Not instrumented, since this loop would otherwise take most of a sanitized test's time.
__attribute__((no_sanitize("address", "undefined", "thread"))) float Dot(const float* a,
                                                                         const float* b,
                                                                         int64_t depth) {
  float sum = 0;
  for (int64_t k = 0; k < depth; ++k) sum += a[k] * b[k];
  return sum;
}

void Multiply(const Problem& problem, float alpha, float beta, void* target, bool tf32) {
  const Layout& d = problem.d;
  const int64_t depth = problem.a.depth();
  for (int64_t batch = 0; batch < d.batches; ++batch) {
    const std::vector<float> a = Unpack(problem.a, batch, tf32 ? 0xffffe000U : ~0U);
    const std::vector<float> b = Unpack(problem.b, batch, tf32 ? 0xffffe000U : ~0U);
    for (int64_t column = 0; column < d.columns; ++column) {
      for (int64_t row = 0; row < d.rows; ++row) {
        const int64_t index = d.Index(batch, row, column);
        const float sum = alpha * Dot(&a[row * depth], &b[column * depth], depth);
        Store(target, d.type, index, beta == 0 ? sum : sum + beta * Load(target, d.type, index));
      }
    }
  }
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const Entry entry;
  if (entry.error() != CUDA_SUCCESS) return StatusOf(entry.error());
  FakeGpu& gpu = entry.gpu();
  if (!gpu.Owns(handle)) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (c != d || c_layout != d_layout) return Invalid("a C that the fake cannot tell from D");
  if (algorithm == nullptr) return Invalid("no algorithm, so that no preference holds");
  const Preference chosen = Unwrap(algorithm);
  if ((chosen.reduction_mask & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0 ||
      (chosen.numerics_mask & CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32) != 0) {
    return Invalid("leave to sum in the output's type, or to use TF32");
  }
  if (workspace_bytes < chosen.workspace_bytes || std::bit_cast<uintptr_t>(workspace) % 256 != 0) {
    return Invalid("a workspace that is too small or misaligned");
  }
  Problem problem = ProblemOf(operation, a_layout, b_layout, d_layout);
  const cublasStatus_t known_fault = RejectKnownFaults(gpu, problem, chosen.algorithm_id);
  if (known_fault != CUBLAS_STATUS_SUCCESS) return known_fault;
  problem.a.data = a;
  problem.b.data = b;
  const std::array<std::pair<const void*, Layout>, 4> matrices = {
      {{a, problem.a.layout}, {b, problem.b.layout}, {c, problem.d}, {d, problem.d}}};
  for (size_t i = 0; i < matrices.size(); ++i) {
    const auto& [data, layout] = matrices[i];
    const uint64_t batch_bytes = layout.batch_stride * layout.element_bytes();
    if ((std::bit_cast<uintptr_t>(data) | batch_bytes) % chosen.alignments[i] != 0) {
      return Invalid("a matrix that is less aligned than was promised");
    }
  }

  ++Shared().counts.products;
  gpu.CountUser(std::array{std::bit_cast<CUdeviceptr>(a), std::bit_cast<CUdeviceptr>(b),
                           std::bit_cast<CUdeviceptr>(d)});
  const bool tf32 = Shared().faults.tf32_gpu == gpu.ordinal;
  const float scale = *static_cast<const float*>(alpha);
  const float carry = *static_cast<const float*>(beta);
  const CUresult queued = entry.Enqueue(stream, [=, &gpu] {
    bool held = gpu.Holds(std::bit_cast<CUdeviceptr>(workspace), workspace_bytes);
    for (const auto& [data, layout] : matrices) {
      held = held && gpu.Holds(std::bit_cast<CUdeviceptr>(data), layout.bytes());
    }
    if (held && Shared().faults.skips_kernels) return;
    if (held) return Multiply(problem, scale, carry, d, tf32);
    gpu.poison = Reject("a matrix or workspace outside its memory");
  });
  return queued == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // namespace

void AddFakeCublas(Driver& driver) { HP_CUBLAS_FUNCTIONS(HP_ADD) }

}  // namespace halfpipe::cuda::fake
