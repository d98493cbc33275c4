# Turns variants.cmake into fatbins, and into the C table that embeds them. Sets `kernel_table` and `kernel_images`.
# Without nvcc, the table has its rows but no fatbins.
set(kernel_sources ${CMAKE_CURRENT_LIST_DIR})
set(kernel_folder ${CMAKE_CURRENT_BINARY_DIR}/kernels)
set(kernel_table ${kernel_folder}/table.c)
set(serialized "Potential Performance Loss|is injected|setmaxnreg' ignored")
if(EXATTN_NVCC)
    file(REAL_PATH ${EXATTN_NVCC} toolkit)
    cmake_path(SET toolkit NORMALIZE ${toolkit}/../..)
endif()

macro(add_image name source forbidden)
    set(image ${kernel_folder}/${name}/image.fatbin)
    # 177 and 549: a variant leaves some shared functions unused, and some values unset on paths that never read them.
    set(command ${EXATTN_NVCC} -fatbin -O3 -gencode=arch=compute_90a,code=sm_90a --compress-mode=size -Xptxas=-v
        -diag-suppress=177,549 -I${kernel_folder}/${name} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
        -MD -MF ${image}.d ${kernel_sources}/${source})
    set(guard "")
    if(EXATTN_STRICT)
        set(guard "warning|${forbidden}")
    endif()
    file(MAKE_DIRECTORY ${kernel_folder}/${name})
    add_custom_command(OUTPUT ${image} DEPFILE ${image}.d COMMENT "Compiling kernel ${name}" VERBATIM
        COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" -DOUTPUT=${image} "-DFORBIDDEN=${guard}"
                -P ${kernel_sources}/compile.cmake)
    list(APPEND kernel_images ${image})
    get_filename_component(stem ${source} NAME_WE)
    if(NOT TARGET tidy_${stem}) # clang-tidy reads each source as its first variant
        add_custom_target(tidy_${stem} VERBATIM COMMAND clang-tidy --quiet ${kernel_sources}/${source} --
            -x cuda --cuda-device-only --cuda-gpu-arch=sm_90a -nocudalib --cuda-path=${toolkit} -Wno-unknown-cuda-version
            -fno-caret-diagnostics -I${kernel_folder}/${name} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
        add_dependencies(tidy_kernels tidy_${stem})
    endif()
    string(APPEND embedded "EMBED(exa_${name}_image, \"${image}\");\n")
endmacro()

macro(variant source head_size kind queries keys)
    string(TOUPPER ${source} pass)
    string(TOUPPER ${kind} KIND)
    set(switches "PASS = ${pass}_PASS, KIND = ${KIND}_KIND, D = ${head_size}, TILE_QUERIES = ${queries}, TILE_KEYS = ${keys}")
    foreach(setting ${default_switches} ${ARGN})
        string(REGEX MATCH "(.+)=(.+)" matched ${setting})
        set(${CMAKE_MATCH_1} ${CMAKE_MATCH_2})
    endforeach()
    foreach(setting ${default_switches})
        string(REGEX MATCH "[^=]+" switch ${setting})
        string(APPEND switches ", ${switch} = ${${switch}}")
    endforeach()
    set(faults "${serialized}")
    if(KIND STREQUAL "PLAIN")
        string(APPEND faults "|[1-9][0-9]* bytes spill")
    endif()

    string(REGEX REPLACE "TMA_LOADER|LOADER" "" prefix ${LOADER})
    string(TOLOWER "${prefix}" prefix)
    set(threads "128 * (${GROUPS} + 1)")
    if(LOADER STREQUAL "GATHER_LOADER")
        set(threads 512) # loading warps fill the block
    elseif(pass STREQUAL "DECODE_THIN")
        set(threads 128)
    endif()
    set(types bf16:EXA_BFLOAT16 f16:EXA_FLOAT16)
    if(LOADER STREQUAL "FP8_LOADER")
        set(types f16:EXA_FLOAT16)
    endif()

    foreach(type ${types})
        string(REGEX MATCH "(.+):(.+)" matched ${type})
        set(name hopper_${source}_${prefix}${CMAKE_MATCH_1}_d${head_size}_${kind}_${queries}x${keys})
        set(symbol 0)
        if(EXATTN_NVCC)
            set(symbol exa_${name}_image)
            file(CONFIGURE OUTPUT ${kernel_folder}/${name}/switches.h CONTENT
                "#define KERNEL_NAME ${name}\n#define PTX_TYPE \"${CMAKE_MATCH_1}\"\nenum { TYPE = ${CMAKE_MATCH_2}, ${switches} };\n")
            add_image(${name} hopper/${source}.cu "${faults}")
        endif()
        string(APPEND rows "    {\"${name}\", ${symbol}, ${pass}_PASS, ${CMAKE_MATCH_2}, ${head_size}, ${queries}, "
            "${keys}, ${threads}, ${RESIDENTS}, ${KIND}_KIND, ${LOADER}, ${VALUE_SIZE}},\n")
    endforeach()
endmacro()

include(${kernel_sources}/variants.cmake)
if(EXATTN_NVCC)
    add_image(support support/support.cu "[1-9][0-9]* bytes spill")
endif()
configure_file(${kernel_sources}/table.c.in ${kernel_table} @ONLY)
