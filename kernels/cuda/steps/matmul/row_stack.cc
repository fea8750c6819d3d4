#include "kernels/cuda/steps/matmul/row_stack.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

// The copy is a concat of this many parts, so one kernel serves any number of pieces up to that.
constexpr int kStackParts = 32;
// Its accesses. Those of the parts follow.
constexpr int kStackPosition = 0;
constexpr int kStackTarget = 1;

TapeKernel MakeStackKernel(DType from, DType to) {
  using enum Instruction::Kind;
  Concat concat = {.position = kStackPosition, .types = {from}};
  for (int part = 0; part < kStackParts; ++part) concat.parts.push_back({kStackTarget + 1 + part});
  return MakeTapeKernel(
      CopyTape({.kind = kLoadParts, .dtype = from, .argument = kStackPosition}, to, kStackTarget),
      /*rank=*/2, /*row_rank=*/0, {std::move(concat)});
}

const TapeKernel& StackKernel(DType from, DType to) {
  static const auto* const kernels = [] {
    auto* const made = new std::map<std::pair<DType, DType>, TapeKernel>;
    using enum DType;
    for (const DType source : {kF16, kBf16, kF32, kU8, kI8}) {
      for (const DType target : {kF16, kBf16, kF32}) {
        if (target != source && target != kF32 && !IsByte(source)) continue;
        (*made)[{source, target}] = MakeStackKernel(source, target);
      }
    }
    return made;
  }();
  return kernels->at({from, to});
}

// How many of the first pieces form a rectangle of one type that a launch can take.
size_t RunLength(std::span<const StackPiece> pieces) {
  pieces = pieces.first(std::min<size_t>(pieces.size(), kStackParts));
  const auto last = std::ranges::adjacent_find(pieces, [](const auto& above, const auto& below) {
    return above.dtype != below.dtype || above.depth_begin != below.depth_begin ||
           above.depth_end != below.depth_end || above.row_end != below.row_begin;
  });
  return last == pieces.end() ? pieces.size() : last - pieces.begin() + 1;
}

absl::Status CopyRun(const LaunchContext& launch, std::span<const StackPiece> run, DType dtype,
                     const View& stack) {
  const StackPiece& top = run.front();
  std::vector<View> views = {{.origin = top.row_begin, .strides = {1, 0}},
                             stack.From({top.row_begin, top.depth_begin})};
  for (size_t part = 0; part < kStackParts; ++part) {
    // The windows of the spare parts are empty.
    const StackPiece& piece = run[std::min(part, run.size() - 1)];
    views.push_back(piece.source.From({top.row_begin - piece.row_begin, 0}));
    views.back().window_end = piece.row_end;
  }
  return LaunchTape(launch, StackKernel(top.dtype, dtype),
                    {run.back().row_end - top.row_begin, top.depth_end - top.depth_begin}, views);
}

}  // namespace

absl::StatusOr<ScratchArray> StackRows(const LaunchContext& launch, DType dtype, int64_t rows,
                                       int64_t depth, std::span<StackPiece> pieces) {
  HP_ASSIGN_OR_RETURN(ScratchArray stack,
                      ScratchArray::Make(launch, dtype, {rows, StackStride(depth)}));
  std::ranges::sort(pieces, {}, [](const StackPiece& piece) {
    return std::tuple(piece.depth_begin, piece.row_begin);
  });
  while (!pieces.empty()) {
    const size_t length = RunLength(pieces);
    HP_RETURN_IF_ERROR(CopyRun(launch, pieces.first(length), dtype, stack.view));
    pieces = pieces.subspan(length);
  }
  return stack;
}

}  // namespace halfpipe::cuda
