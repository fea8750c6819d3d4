#include "kernels/cuda/steps/launch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/spread.h"

namespace halfpipe::cuda {
namespace {

using Kind = Instruction::Kind;

absl::Status LaunchWithWords(const LaunchContext& launch, const TapeKernel& tape, const Grid& grid,
                             const kernel::Header& header, const std::vector<Word>& words) {
  HP_ASSIGN_OR_RETURN(auto loaded, launch.gpu.KernelFor(tape.source));
  if (words.size() <= kernel::kMaxInlineWords) {
    kernel::Arguments<kernel::kMaxInlineWords> arguments;
    arguments.header = header;
    std::ranges::copy(words, arguments.words);
    return launch.stream.Launch(
        std::move(loaded), grid,
        BytesOf(arguments).first(sizeof header + words.size() * sizeof(Word)));
  }
  const auto bytes = static_cast<int64_t>(words.size() * sizeof(Word));
  HP_ASSIGN_OR_RETURN(const DeviceMemory spilled, launch.stream.Scratch(bytes));
  HP_RETURN_IF_ERROR(launch.stream.Upload(spilled.address(), words.data(), bytes));
  kernel::SpilledArguments arguments = {header, std::bit_cast<const Word*>(spilled.address())};
  return launch.stream.Launch(std::move(loaded), grid, BytesOf(arguments));
}

absl::Status LaunchSpread(const LaunchContext& launch, const TapeKernel& tape, Spread spread,
                          const std::vector<Word>& words) {
  kernel::Header& header = spread.header;
  header.fault = launch.fault;
  if (spread.parts == 1) return LaunchWithWords(launch, tape, spread.grid, header, words);
  HP_ASSIGN_OR_RETURN(
      const DeviceMemory partials,
      launch.stream.Scratch(tape.reductions * spread.parts * header.items * int64_t{sizeof(Word)}));
  header.partials = partials.address();
  for (; header.pass < tape.passes; ++header.pass) {
    if (header.pass == tape.passes - 1 && !tape.last_pass_has_elements) {
      spread.grid.blocks = header.row_blocks;
    }
    HP_RETURN_IF_ERROR(LaunchWithWords(launch, tape, spread.grid, header, words));
  }
  return absl::OkStatus();
}

}  // namespace

View View::From(const Shape& start) const {
  View moved = *this;
  for (size_t axis = 0; axis < start.size(); ++axis) {
    moved.origin += start[axis] * strides[axis] * element_bytes;
  }
  return moved;
}

std::vector<View> ViewsFrom(std::span<const View> views, const Shape& start) {
  std::vector<View> moved;
  moved.reserve(views.size());
  for (const View& view : views) moved.push_back(view.From(start));
  return moved;
}

View DenseView(Word origin, DType dtype, const Shape& shape) {
  return {origin, SizeOf(dtype), DenseLayout(shape).strides};
}

absl::Status ForEachChunk(const Shape& shape, const Shape& limit,
                          absl::FunctionRef<absl::Status(const Box&)> visit) {
  const int rank = static_cast<int>(shape.size());
  Box box = {Shape(rank, 0), shape};
  for (int carry = 0; carry >= 0;) {
    for (int axis = 0; axis < rank; ++axis) {
      box.shape[axis] = std::min(limit[axis], shape[axis] - box.start[axis]);
    }
    HP_RETURN_IF_ERROR(visit(box));
    for (carry = rank - 1; carry >= 0; --carry) {
      box.start[carry] += limit[carry];
      if (box.start[carry] < shape[carry]) break;
      box.start[carry] = 0;
    }
  }
  return absl::OkStatus();
}

Shape LimitLeadingAxes(Shape shape, int end, int64_t count) {
  for (int axis = end - 1; axis >= 0; --axis) {
    shape[axis] = std::clamp<int64_t>(count, 1, shape[axis]);
    count /= shape[axis];
  }
  return shape;
}

int64_t BlocksToCover(int64_t items) {
  return std::min(DivideUp(items, kernel::kBlockThreads), int64_t{1} << 20);
}

absl::StatusOr<std::vector<Word>> PackWords(const LaunchContext& launch, const TapeKernel& tape,
                                            const Shape& shape, std::span<const View> views,
                                            std::span<const Scalar> constants) {
  std::vector<Word> words;
  words.reserve(tape.words);
  words.assign(shape.begin(), shape.end());
  const auto add_view = [&](const View& view) {
    words.push_back(view.origin);
    words.insert(words.end(), view.strides.begin(), view.strides.end());
  };
  for (const Instruction& instruction : tape.tape) {
    const Kind kind = instruction.kind;
    if (kind == Kind::kConstant) {
      const Scalar constant = constants[instruction.argument];
      words.push_back(instruction.lane == Lane::kFloat ? std::bit_cast<uint32_t>(constant.real)
                                                       : constant.integer);
    } else if (kind == Kind::kLookup) {
      HP_ASSIGN_OR_RETURN(const Word table,
                          launch.gpu.Table(instruction.op, instruction.dtype, launch.stream));
      words.push_back(table);
    } else if (instruction.has_access()) {
      const View& view = views[instruction.argument];
      add_view(view);
      if (kind == Kind::kGather || kind == Kind::kContains) {
        words.insert(words.end(), {view.gathered.stride, view.gathered.size});
      } else if (kind == Kind::kLoadParts) {
        for (const Concat::Part& part : tape.ConcatOf(instruction).parts) {
          words.insert(words.end(), {views[part.access].window_end, part.type});
          add_view(views[part.access]);
        }
      }
    }
  }
  return words;
}

absl::Status LaunchTape(const LaunchContext& launch, const TapeKernel& tape, const Shape& shape,
                        std::span<const View> views, std::span<const Scalar> constants) {
  const auto launch_box = [&](const Shape& box, std::span<const View> from) -> absl::Status {
    HP_ASSIGN_OR_RETURN(const auto words, PackWords(launch, tape, box, from, constants));
    return LaunchSpread(launch, tape, SpreadTape(tape, box, launch.gpu), words);
  };
  const Shape limit = LaunchLimit(tape, shape, launch.gpu.tuning());
  if (limit == shape) return launch_box(shape, views);
  return ForEachChunk(shape, limit, [&](const Box& box) {
    return launch_box(box.shape, ViewsFrom(views, box.start));
  });
}

}  // namespace halfpipe::cuda
