// What the planner asks of every kind of step. Each kind is a struct in this folder, which holds
// the parameters that only it has.
#pragma once

#include <concepts>
#include <span>
#include <string>

#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/buffer.h"
#include "kernels/compiler/plan/loop_nest.h"

namespace halfpipe {

struct ProductStep;

// No member has a default, since a wrong one would give wrong results. `access` is an index into
// the nest's accesses.
template <typename Kind>
concept StepKind = std::equality_comparable<Kind> &&
                   requires(const Kind kind, Kind pattern, LoopNest nest, int access, Box box,
                            std::span<const Buffer> buffers, SizeVisitor visit) {
                     // The lowest and highest element that the step touches through `access` to
                     // compute `box`. A band starts as soon as these have arrived, or been
                     // uploaded.
                     { kind.ExtentOf(nest, access, box) } -> std::same_as<Extent>;
                     // Whether many rows read the same elements of that input, as they do a
                     // product's right operand. Its producer then cannot hand it over band by band.
                     { kind.NeedsWhole(access) } -> std::same_as<bool>;
                     // The matrix product that the step computes, or null.
                     { kind.product() } -> std::same_as<const ProductStep*>;
                     // Called after Step::MergeAxes(), to put back any unit axis that the kind's
                     // kernels expect.
                     kind.RestoreAxes(nest);
                     // Visits each of the kind's own sizes and strides.
                     pattern.ForEachSize(visit);
                     // The heap memory that the kind owns.
                     { kind.heap_bytes() } -> std::same_as<int64_t>;

                     // For `explain`: the start of the step's line, and the flops that the kind
                     // adds to the tape's.
                     { kind.Headline(nest, buffers) } -> std::same_as<std::string>;
                     { kind.FlopsPerElement(nest) } -> std::same_as<double>;

                     // Debug checks of all that the devices' kernels rely on.
                     kind.Verify(nest);
                   };

}  // namespace halfpipe
