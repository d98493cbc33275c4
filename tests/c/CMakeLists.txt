# The tests link the static library, so that they can reach the checks and plans that the shared one hides.
add_library(test_support STATIC function.c harness.c process.c reference.c replay.c scene.c scene_score.c serving.c tensors.c)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(test_support PUBLIC _GNU_SOURCE)
target_link_libraries(test_support PUBLIC exattn_static Threads::Threads m)
if(EXATTN_SANITIZE) # the float64 reference would take most of the time, and is not what is being checked
    set_property(SOURCE function.c reference.c tangent_reference.c tensors.c
        PROPERTY COMPILE_OPTIONS -O3 -fno-sanitize=all)
endif()

if(EXATTN_X86 AND LINUX)
    add_library(amx_model OBJECT amx_model.c)
    target_link_libraries(amx_model PRIVATE test_support)
    target_link_options(amx_model INTERFACE LINKER:--wrap=exa_cpu_features)
    set(models amx_model)
endif()

function(add_test_program name)
    add_executable(test_${name} test_${name}.c)
    target_link_libraries(test_${name} PRIVATE ${models} test_support)
endfunction()

function(add_test_run name program environment)
    add_test(NAME ${name} COMMAND test_${program} ${ARGN})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

foreach(name amx_refused bad_input balance defaults dropout interrupt limits load overlap schedule shortage traffic visible)
    add_test_program(${name})
    add_test_run(${name} ${name} "")
endforeach()
foreach(name aligned_alloc calloc fopen malloc pthread_atfork pthread_create)
    target_link_options(test_shortage PRIVATE LINKER:--wrap=${name})
endforeach()

set(instruction_sets plain)
if(EXATTN_X86)
    list(APPEND instruction_sets avx2 avx512)
    set(paired_sets avx512_bf16 amx)
elseif(EXATTN_ARM)
    list(APPEND instruction_sets neon)
endif()
function(add_test_on name)
    add_test_program(${name})
    foreach(instruction_set ${ARGN})
        add_test_run(${name}.${instruction_set} ${name} EXATTN_CPU=${instruction_set})
    endforeach()
endfunction()

foreach(name block_mask encoding merge)
    add_test_on(${name} ${instruction_sets})
endforeach()
foreach(name attention hidden_values score score_programs serving tangents threads)
    add_test_on(${name} ${instruction_sets} ${paired_sets})
endforeach()
target_sources(test_tangents PRIVATE tangent_reference.c)

add_subdirectory(../fuzz ../fuzz)

if(NOT EXATTN_NVCC)
    add_test(NAME launch COMMAND ${CMAKE_COMMAND} -E echo "This build has no GPU code")
    set_tests_properties(launch PROPERTIES SKIP_REGULAR_EXPRESSION "no GPU code")
    return()
endif()

add_library(fake_driver SHARED fake_driver.c)
set_target_properties(fake_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY fake_driver C_VISIBILITY_PRESET default)
add_test_program(launch)
add_dependencies(test_launch fake_driver)
foreach(target fake_driver test_launch)
    target_include_directories(${target} SYSTEM PRIVATE ${EXATTN_CUDA_INCLUDE})
endforeach()
add_test_run(launch launch LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/fake_driver)

# An empty file stops the loader's search, so this also works on a machine that has a driver.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/no_driver/libcuda.so.1 "")
add_test_run(launch.no_driver launch LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/no_driver no_driver)
