# How every library, program and test of the project is compiled.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# The numeric contract forbids contracting a * b + c.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-missing-field-initializers)
if(HALFPIPE_WARNINGS_AS_ERRORS)
  add_compile_options(-Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 reports these inside the standard library on correct code.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized -Wno-psabi)
  # It also merges identical functions of different types, and then warns of their array bounds.
  add_compile_options(-fno-ipa-icf)
else()
  add_compile_options(-Wthread-safety)
endif()
if(HALFPIPE_DEBUG_CHECKS)
  add_compile_definitions(HALFPIPE_DEBUG_CHECKS)
endif()
if(HALFPIPE_SANITIZE)
  add_compile_options(-fsanitize=${HALFPIPE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${HALFPIPE_SANITIZE})
endif()

include(${CMAKE_CURRENT_LIST_DIR}/precompiled_headers.cmake)

if(HALFPIPE_BUILD_TESTS)
  enable_testing()
  # Each test leaves a JUnit report here, in which .ci/run looks for skips.
  set(halfpipe_reports ${PROJECT_BINARY_DIR}/reports)
  find_package(GTest REQUIRED)
  # Optimizing assertions takes far longer than running them.
  set(halfpipe_test_options -O0)
  if(HALFPIPE_SANITIZE MATCHES "undefined")
    # So does checking every pointer in them, and AddressSanitizer catches a bad one anyway.
    list(APPEND halfpipe_test_options -fno-sanitize=alignment,null,pointer-overflow,vptr)
  endif()
  halfpipe_header_set(test HEADERS <gmock/gmock.h> <gtest/gtest.h> LINK GTest::gmock
                      OPTIONS ${halfpipe_test_options})
endif()

# halfpipe_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...] [HEADER_SET SET]) defines
# halfpipe_NAME. SET names its precompiled headers, and is `standard` by default.
function(halfpipe_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER_SET" "SOURCES;PUBLIC;PRIVATE")
  if(NOT arg_HEADER_SET)
    set(arg_HEADER_SET standard)
  endif()
  add_library(halfpipe_${name} STATIC ${arg_SOURCES})
  halfpipe_use_header_set(halfpipe_${name} ${arg_HEADER_SET})
  if(HALFPIPE_SANITIZE AND NOT arg_HEADER_SET STREQUAL "test")
    # A unity build instruments each template once, which saves a third of the time. So two sources
    # of one library cannot give the same name to things of their own.
    set_target_properties(halfpipe_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    target_compile_options(halfpipe_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
  target_include_directories(halfpipe_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/include)
    target_include_directories(halfpipe_${name}
                               PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  endif()
  target_compile_features(halfpipe_${name} PUBLIC cxx_std_20)
  target_link_libraries(halfpipe_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# halfpipe_vectorize(SOURCE ...) leaves the plain loops of these sources to the compiler's
# vectorizer. They get no precompiled header, with which GCC 12 leaves some of those loops scalar.
function(halfpipe_vectorize)
  set_source_files_properties(${ARGN} PROPERTIES
    COMPILE_OPTIONS "-ftree-vectorize;-fopenmp-simd;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# halfpipe_suite(NAME ...) defines a library of tests that several programs run. They take its
# objects, since nothing refers to a test and a linker would leave it in the archive.
function(halfpipe_suite name)
  halfpipe_library(${name} HEADER_SET test ${ARGN})
  target_compile_options(halfpipe_${name} PRIVATE ${halfpipe_test_options})
endfunction()

# halfpipe_test(NAME SOURCES ... DEPS ...) defines the GoogleTest program NAME_test.
function(halfpipe_test name)
  if(NOT HALFPIPE_BUILD_TESTS)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_executable(${name}_test ${arg_SOURCES})
  target_compile_options(${name}_test PRIVATE ${halfpipe_test_options})
  halfpipe_use_header_set(${name}_test test)
  target_link_libraries(${name}_test PRIVATE ${arg_DEPS} GTest::gmock GTest::gtest_main)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_output=xml:${halfpipe_reports}/${name}.xml)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()
