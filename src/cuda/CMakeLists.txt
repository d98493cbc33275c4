# Every build plans for GPUs, so that it can explain a call on one.
include(../kernels/build.cmake)
target_sources(exattn_objects PRIVATE backward.c choice.c chunks.c decoding.c plan.c refusals.c score.c short.c staged_keys.c staging.c sweep.c ${kernel_table})
if(NOT EXATTN_NVCC)
    target_sources(exattn_objects PRIVATE absent.c)
    return()
endif()

add_custom_target(exattn_kernels DEPENDS ${kernel_images})
add_dependencies(exattn_objects exattn_kernels)
set_source_files_properties(${kernel_table} TARGET_DIRECTORY exattn_objects PROPERTIES OBJECT_DEPENDS "${kernel_images}")
target_sources(exattn_objects PRIVATE attend.c backend.c driver.c launch.c reports.c tensor_map.c)
target_include_directories(exattn_objects SYSTEM PRIVATE ${EXATTN_CUDA_INCLUDE})
