#include "kernels/cuda/testing/event_timer.h"

#include <tuple>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

struct Timer {
  Driver driver;
  std::function<void(CUstream)> before_start;
  // The stream being timed, or null if no work has been queued since the last synchronization.
  CUstream stream = nullptr;
  CUevent start = nullptr;
  CUevent end = nullptr;
  double seconds = 0;
  CUresult error = CUDA_SUCCESS;

  void Note(CUresult result) {
    if (error == CUDA_SUCCESS) error = result;
  }
};

Timer timer;

void Start(CUstream stream) {
  if (std::exchange(timer.stream, stream) != nullptr) return;
  timer.Note(timer.driver.cuEventCreate(&timer.start, CU_EVENT_DEFAULT));
  timer.Note(timer.driver.cuEventCreate(&timer.end, CU_EVENT_DEFAULT));
  if (timer.before_start) timer.before_start(stream);
  timer.Note(timer.driver.cuEventRecord(timer.start, stream));
}

CUresult Synchronize(CUstream stream) {
  if (stream != timer.stream) return timer.driver.cuStreamSynchronize(stream);
  timer.Note(timer.driver.cuEventRecord(timer.end, stream));
  const CUresult result = timer.driver.cuStreamSynchronize(stream);
  float milliseconds = 0;
  timer.Note(timer.driver.cuEventElapsedTime(&milliseconds, timer.start, timer.end));
  timer.seconds += milliseconds * 1e-3;
  timer.Note(timer.driver.cuEventDestroy(timer.start));
  timer.Note(timer.driver.cuEventDestroy(timer.end));
  timer.stream = nullptr;
  return result;
}

// Stands in for the table's member `kFunction`, which queues work on its one stream argument.
template <auto kFunction, typename Result, typename... Arguments>
Result Timed(Arguments... arguments) {
  Start(std::get<CUstream>(std::tuple(arguments...)));
  return (timer.driver.*kFunction)(arguments...);
}

}  // namespace

Driver WithEventTimer(const Driver& driver, std::function<void(CUstream)> before_start) {
  timer = {.driver = driver, .before_start = std::move(before_start)};
  Driver timed = driver;
  timed.cuLaunchKernel = Timed<&Driver::cuLaunchKernel>;
  timed.cublasLtMatmul = Timed<&Driver::cublasLtMatmul>;
  timed.cuStreamSynchronize = Synchronize;
  return timed;
}

absl::StatusOr<double> TakeTimedSeconds() {
  HP_RETURN_IF_ERROR(ToStatus(timer.driver, timer.error, "timing with events"));
  return std::exchange(timer.seconds, 0);
}

}  // namespace halfpipe::cuda
