halfpipe_library(cpu
  SOURCES attention/attention_kernel.cc attention/attention_tiles.cc attention/block_prefetcher.cc
          profiling_runner.cc
          attention/query_set.cc attention/spans.cc common/transposed.cc cpu_device.cc
          conv/conv_kernel.cc conv/conv_tiling.cc conv/filters.cc conv/patch.cc conv/tile_sums.cc
          conv/window_classes.cc
          cpu_runner.cc estimate.cc lowering.cc
          matmul/blocking.cc
          matmul/joint_product.cc matmul/operand.cc matmul/product_kernel.cc matmul/product_tiles.cc
          matmul/strategies/chained_strategy.cc matmul/strategies/dots.cc
          matmul/strategies/matrices.cc matmul/strategies/panels.cc matmul/strategies/small_batch.cc
          matmul/strategies/stationary.cc matmul/strategies/streaming.cc
          matmul/strategies/streaming_groups.cc matmul/strategies/triangle.cc matmul/strategy.cc
          matmul/symmetry.cc
          pool/pool_kernel.cc scan/scan_kernel.cc
          rank/best_ranking.cc
          rank/column_argmax.cc rank/merge_sort.cc rank/ranking.cc rank/running_ranking.cc
          rank/short_row_ranking.cc rank/sort_kernel.cc rank/sorting_ranking.cc
          rank/top_k_kernel.cc reduce/column_chains.cc reduce/column_kernel.cc reduce/column_nests.cc
          reduce/reduce_kernel.cc tape/block_runner.cc tape/concat.cc tape/fuse_runs.cc tape/gather.cc
          tape/hoist.cc tape/lookahead.cc
          tape/map_kernel.cc tape/memory_traffic.cc tape/registers.cc tape/row_kernel.cc tape/tape_machine.cc
          tape/tape_program.cc tape/walk.cc weight_layouts.cc
          reduce/segment_sum_kernel.cc
          scatter/accumulating_scatter.cc scatter/direct_scatter.cc scatter/operands.cc
          scatter/scatter_kernel.cc scatter/sorting_scatter.cc
  PUBLIC halfpipe_runtime
  PRIVATE halfpipe_simd)
halfpipe_vectorize(conv/patch.cc rank/sort_kernel.cc reduce/column_kernel.cc
                   scatter/accumulating_scatter.cc scatter/direct_scatter.cc scatter/operands.cc
                   scatter/sorting_scatter.cc)

halfpipe_test(cpu
  SOURCES attention_test.cc concat_test.cc reduce_test.cc tape_test.cc
          pool_test.cc scan_test.cc
          conv_test.cc
          cpu_device_test.cc layout_test.cc strategy_test.cc
          scatter_test.cc
          rank_test.cc split_sums_test.cc $<TARGET_OBJECTS:halfpipe_device_suite>
  DEPS halfpipe_cpu halfpipe_runtime_testing halfpipe_simd)
halfpipe_test(cpu_guard
  SOURCES guard_test.cc $<TARGET_OBJECTS:halfpipe_guard_suite>
  DEPS halfpipe_cpu)
