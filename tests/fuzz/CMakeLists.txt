# Every build compiles these, so that they stay current and are linted. Only one that is instrumented links them.
add_library(fuzz_targets OBJECT append.c attention.c block_mask.c choices.c contents.c elements.c fuzz.c memory.c
    merge.c promises.c quantize.c scene.c score.c tensors.c)
target_include_directories(fuzz_targets PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_targets PUBLIC exattn_static m)

if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
    target_compile_options(fuzz_targets PRIVATE -O2 -fno-sanitize=fuzzer-no-link) # only the library's paths count
    # These visit every element, and would take longer than the kernels.
    set_source_files_properties(contents.c promises.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
    add_executable(fuzz)
    target_link_libraries(fuzz PRIVATE fuzz_targets)
    target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
