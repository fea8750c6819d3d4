// What the host passes to the convolution kernels.
#pragma once

#include "kernels/cuda/kernel/product_abi.h"

namespace halfpipe::kernel {

// The sizes of the result are the epilogue's. Pairs have the height and then the width.
struct ConvArguments {
  // Strides count elements: along images or filters, channels, rows and columns.
  struct Operand {
    Word address;
    Word strides[4];
  };

  Operand images;
  Operand weights;
  Word input[2];
  Word groups;
  // These two are of one group.
  Word channels;
  Word filters;
  int size[2];
  int stride[2];
  int padding[2];
  int dilation[2];
};

// The kernel on tensor cores fills one stage while it multiplies the other.
using ConvTiling = Tiling<64, 64, 2, 4, 3>;

}  // namespace halfpipe::kernel
