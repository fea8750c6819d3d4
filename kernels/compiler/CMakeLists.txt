# The prelude is embedded in the server, as text.
set(prelude_text "")
foreach(part IN ITEMS elementwise making ordering products python reductions shapes)
  set(path ${CMAKE_CURRENT_SOURCE_DIR}/library/prelude/${part}.hp)
  file(READ ${path} text)
  string(APPEND prelude_text "${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endforeach()
configure_file(library/prelude_text.cc.in prelude_text.cc @ONLY)

# From text to a Graph.
halfpipe_library(language
  SOURCES compile_meter.cc expand/compile.cc expand/declarations.cc expand/expander.cc
          expand/free_names.cc
          expand/expander_calls.cc expand/expander_control.cc expand/expander_names.cc
          expand/outer_names.cc expand/scopes.cc
          functions/elementwise.cc functions/folding.cc functions/indexing.cc functions/integers.cc
          functions/literal.cc functions/matmul.cc functions/operators.cc functions/python_values.cc
          functions/value.cc graph/checked_indices.cc graph/graph_builder.cc graph/layout.cc
          library/advice.cc library/arguments.cc library/attention.cc library/builtins.cc
          library/einsum.cc library/ordering.cc library/prelude.cc library/python.cc
          library/reductions.cc library/scatter.cc library/shapes.cc library/sliding.cc
          sizes/size_program.cc sizes/size_trace.cc sizes/sym_int.cc sizes/sym_shape.cc
          syntax/constant.cc syntax/declaration.cc syntax/diagnostics.cc syntax/expression_parser.cc
          syntax/lexer.cc syntax/parser.cc syntax/parser_base.cc
          ${CMAKE_CURRENT_BINARY_DIR}/prelude_text.cc
  PUBLIC halfpipe_ops halfpipe_tensor absl::flat_hash_map absl::flat_hash_set
  PRIVATE absl::cord absl::int128)

# From a Graph to a Plan.
halfpipe_library(plan
  SOURCES plan/box.cc plan/describe.cc plan/loop_nest.cc plan/plan.cc plan/step.cc
          plan/steps/attention.cc plan/steps/product.cc plan/steps/sliding.cc
          plan/traffic.cc planner/fuse/costliest.cc
          planner/compiled_program.cc planner/cuts.cc
          planner/fuse/define.cc planner/fuse/emit.cc planner/fuse/factors.cc planner/fuse/fuse.cc
          planner/fuse/fusion_state.cc planner/fuse/group.cc planner/fuse/inline_parts.cc
          planner/fuse/recompute.cc planner/fuse/traits.cc planner/fuse/writers.cc
          planner/make_plan.cc planner/plan_cache.cc planner/plan_template.cc
          planner/simplify/appends.cc planner/simplify/attend_by_parts.cc
          planner/simplify/gather_by_parts.cc planner/simplify/graph_editor.cc
          planner/simplify/live_nodes.cc planner/simplify/nodes.cc planner/simplify/patches.cc
          planner/simplify/push_selections.cc planner/simplify/selection.cc
          planner/simplify/simplify.cc planner/simplify/sources.cc planner/simplify/split_sums.cc
          planner/stages.cc planner/step_template.cc
  PUBLIC halfpipe_language
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::hash absl::strings)

if(HALFPIPE_BUILD_TESTS)
  halfpipe_library(language_testing
    SOURCES testing/check_graph.cc testing/interpret.cc testing/interpret_library.cc
            testing/random_program.cc
    PUBLIC halfpipe_language
    PRIVATE absl::str_format)
endif()

halfpipe_test(language
  SOURCES expand/attention_test.cc expand/compile_test.cc expand/errors_test.cc expand/hints_test.cc
          expand/control_test.cc expand/integers_test.cc expand/prelude_test.cc
          expand/language_test.cc expand/updates_test.cc testing/examples.cc
  DEPS halfpipe_language_testing absl::str_format)
set_source_files_properties(expand/prelude_test.cc PROPERTIES COMPILE_DEFINITIONS
                            HALFPIPE_REFERENCE_PAGE="${PROJECT_SOURCE_DIR}/docs/functions.md")
halfpipe_test(plan
  SOURCES planner/frugal_test.cc planner/plan_cache_test.cc planner/plan_test.cc
          planner/state_test.cc
  DEPS halfpipe_plan halfpipe_language_testing)
