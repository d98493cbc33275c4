add_executable(demo demo.c)
target_link_libraries(demo PRIVATE exattn m)
if(EXATTN_NVCC)
    # The library needs no CUDA runtime. The demo uses it to allocate and copy, as most programs would.
    find_library(EXATTN_CUDA_RUNTIME cudart_static
        HINTS ${EXATTN_CUDA_INCLUDE}/.. PATH_SUFFIXES lib lib64 REQUIRED)
    target_compile_definitions(demo PRIVATE DEMO_CUDA)
    target_include_directories(demo SYSTEM PRIVATE ${EXATTN_CUDA_INCLUDE})
    target_link_libraries(demo PRIVATE ${EXATTN_CUDA_RUNTIME} Threads::Threads rt ${CMAKE_DL_LIBS})
endif()

add_executable(decode decode.c)
target_link_libraries(decode PRIVATE exattn m)
add_test(NAME decode_example COMMAND decode)

find_package(ggml CONFIG QUIET)
if(TARGET ggml::ggml-cpu)
    add_executable(ggml_example ggml/attention.c ggml/check.c)
    target_link_libraries(ggml_example PRIVATE exattn ggml::ggml-cpu ggml::ggml-base m)
    add_test(NAME ggml_example COMMAND ggml_example)
endif()
