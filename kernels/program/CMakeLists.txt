halfpipe_library(program
  SOURCES builtins.cc compile.cc compile_meter.cc constant.cc declarations.cc diagnostics.cc
          elementwise.cc expander.cc expander_names.cc expression_parser.cc graph_builder.cc
          indexing.cc integers.cc layout.cc lexer.cc literal.cc operators.cc outer_names.cc
          parser.cc reductions.cc scopes.cc shapes.cc value.cc
  PUBLIC halfpipe_ops halfpipe_tensor absl::flat_hash_map absl::flat_hash_set
  PRIVATE absl::cord absl::int128)

if(HALFPIPE_BUILD_TESTS)
  halfpipe_library(program_testing
    SOURCES testing/check_graph.cc testing/interpret.cc testing/random_program.cc
    PUBLIC halfpipe_program
    PRIVATE absl::str_format)
endif()

halfpipe_test(program
  SOURCES compile_test.cc errors_test.cc hints_test.cc integers_test.cc language_test.cc
          testing/examples.cc updates_test.cc
  DEPS halfpipe_program_testing absl::str_format)
