#include "kernels/cuda/testing/event_timer.h"

#include <tuple>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

struct Timer {
  Driver driver;
  std::function<void(CUstream)> before_start;
  bool has_waited = true;
  CUcontext context = nullptr;
  // Both are null until the first kernel.
  CUevent start = nullptr;
  CUevent end = nullptr;
  // The stream whose latest kernels `end` does not cover yet, if any.
  CUstream open = nullptr;
  CUresult error = CUDA_SUCCESS;

  void Note(CUresult result) {
    if (error == CUDA_SUCCESS) error = result;
  }
};

Timer timer;

CUresult PushTimedContext(CUcontext context) {
  timer.context = context;
  return timer.driver.cuCtxPushCurrent(context);
}

CUresult SynchronizeTimed(CUevent event) {
  timer.has_waited = true;
  return timer.driver.cuEventSynchronize(event);
}

// These two stand in for the table's member `kFunction`, which takes one stream argument.
template <auto kFunction, typename Result, typename... Arguments>
Result Timed(Arguments... arguments) {
  timer.open = std::get<CUstream>(std::tuple(arguments...));
  const bool is_first = timer.start == nullptr;
  if (is_first) {
    timer.Note(timer.driver.cuEventCreate(&timer.start, CU_EVENT_DEFAULT));
    timer.Note(timer.driver.cuEventCreate(&timer.end, CU_EVENT_DEFAULT));
  }
  if (std::exchange(timer.has_waited, false) && timer.before_start) timer.before_start(timer.open);
  if (is_first) timer.Note(timer.driver.cuEventRecord(timer.start, timer.open));
  return (timer.driver.*kFunction)(arguments...);
}

// Recording `end` after every kernel would slow them down, so it is left to the download or the
// wait that follows the last.
template <auto kFunction, typename... Arguments>
CUresult AfterTimed(Arguments... arguments) {
  if (timer.open != nullptr) {
    timer.Note(timer.driver.cuEventRecord(timer.end, std::exchange(timer.open, nullptr)));
  }
  return (timer.driver.*kFunction)(arguments...);
}

}  // namespace

Driver WithEventTimer(const Driver& driver, std::function<void(CUstream)> before_start) {
  timer = {.driver = driver, .before_start = std::move(before_start)};
  Driver timed = driver;
  timed.cuCtxPushCurrent = PushTimedContext;
  timed.cuLaunchKernel = Timed<&Driver::cuLaunchKernel>;
  timed.cuGraphLaunch = Timed<&Driver::cuGraphLaunch>;
  timed.cublasLtMatmul = Timed<&Driver::cublasLtMatmul>;
  timed.cuMemcpyDtoHAsync = AfterTimed<&Driver::cuMemcpyDtoHAsync>;
  timed.cuEventRecord = AfterTimed<&Driver::cuEventRecord>;
  timed.cuEventSynchronize = SynchronizeTimed;
  return timed;
}

absl::StatusOr<double> TakeTimedSeconds() {
  float milliseconds = 0;
  if (timer.start != nullptr) {
    const Driver& driver = timer.driver;
    timer.Note(driver.cuCtxPushCurrent(timer.context));
    timer.Note(driver.cuEventElapsedTime(&milliseconds, timer.start, timer.end));
    timer.Note(driver.cuEventDestroy(std::exchange(timer.start, nullptr)));
    timer.Note(driver.cuEventDestroy(std::exchange(timer.end, nullptr)));
    CUcontext popped = nullptr;
    timer.Note(driver.cuCtxPopCurrent(&popped));
  }
  HP_RETURN_IF_ERROR(ToStatus(timer.driver, timer.error, "timing with events"));
  return milliseconds * 1e-3;
}

}  // namespace halfpipe::cuda
