halfpipe_library(plan
  SOURCES box.cc cuts.cc describe.cc factors.cc fuse.cc group.cc plan.cc plan_cache.cc simplify.cc
          stack.cc stages.cc traits.cc
  PUBLIC halfpipe_program
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::hash absl::strings)

halfpipe_test(plan SOURCES plan_cache_test.cc plan_test.cc DEPS halfpipe_plan halfpipe_program_testing)
