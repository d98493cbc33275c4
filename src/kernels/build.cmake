# Turns the two variants.cmake into fatbins, and into the C table that embeds them. Sets `kernel_table` and `kernel_images`.
# The table always has all its rows, so that plans are the same in every build.
set(kernel_sources ${CMAKE_CURRENT_LIST_DIR})
set(kernel_folder ${CMAKE_CURRENT_BINARY_DIR}/kernels)
set(kernel_table ${kernel_folder}/table.c)
set(serialized "Potential Performance Loss|is injected|setmaxnreg' ignored")
if(EXATTN_NVCC)
    file(REAL_PATH ${EXATTN_NVCC} toolkit)
    cmake_path(SET toolkit NORMALIZE ${toolkit}/../..)
endif()

# For each family: the architecture that it is written for, and what its images hold. One PTX is assembled for each
# chip, and is kept for those that get no machine code.
set(hopper_architecture 90a)
set(portable_architecture 80)
list(TRANSFORM EXATTN_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE chips)
list(JOIN chips , chips)
set(hopper_code sm_90a)
set(portable_code ${chips},compute_80)
set(built_families "")
if(EXATTN_NVCC)
    list(APPEND built_families portable)
    if(90 IN_LIST EXATTN_CUDA_ARCHITECTURES)
        list(APPEND built_families hopper)
    endif()
endif()

set(kernel_options -O3 --compress-mode=size -Xptxas=-v
    # A variant leaves some shared functions unused, and some values unset on paths that never read them.
    -diag-suppress=177,549
    # With GNU's extensions, glibc 2.41 and later declare functions such as rsqrt, which clash with CUDA's.
    -U_GNU_SOURCE -D_DEFAULT_SOURCE
    # CUDA's headers include <cmath>, whose special functions would take a third of the time to parse them.
    -D_GLIBCXX_BITS_SPECFUN_H)

macro(add_image name family source forbidden)
    set(image ${kernel_folder}/${name}/image.fatbin)
    set(command ${EXATTN_NVCC} -fatbin -arch=compute_${${family}_architecture} -code=${${family}_code} ${kernel_options}
        -I${kernel_folder}/${name} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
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
    if(NOT TARGET tidy_${family}_${stem}) # each source's first variant
        list(APPEND sample_images ${image})
        add_custom_target(tidy_${family}_${stem} VERBATIM COMMAND clang-tidy --quiet ${kernel_sources}/${source} --
            -x cuda --cuda-device-only --cuda-gpu-arch=sm_${${family}_architecture} -nocudalib --cuda-path=${toolkit}
            -Wno-unknown-cuda-version -fno-caret-diagnostics -D__ldca=__ldg # which its headers lack
            -I${kernel_folder}/${name} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
        add_dependencies(tidy_kernels tidy_${family}_${stem})
    endif()
    string(APPEND embedded "EMBED(exa_${name}_image, \"${image}\");\n")
endmacro()

# Sets each of a family's switches, and lists them all in `switches`.
macro(read_switches defaults source head_size kind queries keys)
    string(TOUPPER ${source} pass)
    string(TOUPPER ${kind} KIND)
    set(switches "PASS = ${pass}_PASS, KIND = ${KIND}_KIND, D = ${head_size}, TILE_QUERIES = ${queries}, TILE_KEYS = ${keys}")
    foreach(setting ${${defaults}} ${ARGN})
        string(REGEX MATCH "(.+)=(.+)" matched ${setting})
        set(${CMAKE_MATCH_1} ${CMAKE_MATCH_2})
    endforeach()
    foreach(setting ${${defaults}})
        string(REGEX MATCH "[^=]+" switch ${setting})
        string(APPEND switches ", ${switch} = ${${switch}}")
    endforeach()
endmacro()

set(bf16_type EXA_BFLOAT16)
set(f16_type EXA_FLOAT16)
set(f32_type EXA_FLOAT32)

# `fields` are those of a Variant from its head size on.
macro(add_row name family source type fields)
    set(symbol 0)
    if(${family} IN_LIST built_families AND NOT ${name} MATCHES "${EXATTN_KERNELS}")
        set(symbol exa_${family}_support_image) # where the driver will not find it
    elseif(${family} IN_LIST built_families)
        set(symbol exa_${name}_image)
        file(CONFIGURE OUTPUT ${kernel_folder}/${name}/switches.h CONTENT
            "#define KERNEL_NAME ${name}\n#define PTX_TYPE \"${type}\"\nenum { TYPE = ${${type}_type}, ${switches} };\n")
        add_image(${name} ${family} ${family}/${source}.cu "${faults}")
    endif()
    string(TOUPPER ${family} FAMILY)
    string(APPEND rows "    {\"${name}\", ${symbol}, ${FAMILY}_FAMILY, ${pass}_PASS, ${${type}_type}, ${fields}},\n")
endmacro()

macro(variant source head_size kind queries keys)
    read_switches(default_switches ${ARGV})
    string(APPEND switches ", PORTABLE = 0, WARPS = 4, WARPS_ACROSS = 1")
    set(faults "${serialized}")
    if(KIND STREQUAL "PLAIN")
        string(APPEND faults "|[1-9][0-9]* bytes spill")
    endif()

    set(prefix "")
    set(types bf16 f16)
    set(threads "128 * (${WARPGROUPS} + 1)")
    set(bytes HOPPER_SHARED_BYTES)
    if(pass MATCHES "_THIN")
        string(REPLACE "NO_" "DIRECT_" prefix ${CONVERSION})
        string(REPLACE "CONVERSION" "" prefix ${prefix})
        if(ADDRESSING STREQUAL "BY_INDEX")
            set(prefix index_)
        endif()
        set(threads 128)
        set(bytes 0) # its loads in flight need L1
        if(pass MATCHES "LATENT")
            set(bytes "${keys} * 2 * WIDEST_VALUES") # a step's values
        endif()
    elseif(WARPGROUPS EQUAL 0)
        set(bytes "${TILES} * 64 * ((${head_size} + 63) / 64 * 128) + 16") # and a barrier
    elseif(CONVERSION STREQUAL "FP8_CONVERSION")
        set(prefix fp8_)
        set(types f16)
        set(threads 512) # loading warps fill the CTA
    elseif(CONVERSION STREQUAL "FP8_SCORES")
        set(prefix fp8_scores_)
    elseif(ADDRESSING MATCHES "BY_(GATHER|INDEX)")
        set(prefix ${CMAKE_MATCH_1}_)
        set(threads 512)
    endif()
    string(TOLOWER "${prefix}" prefix)

    foreach(type ${types})
        add_row(hopper_${source}_${prefix}${type}_d${head_size}_${kind}_${queries}x${keys} hopper ${source} ${type}
            "${head_size}, ${queries}, ${keys}, ${threads}, ${RESIDENTS}, ${KIND}_KIND, ${ADDRESSING}, ${CONVERSION}, ${VALUE_SIZE}, ${bytes}")
    endforeach()
endmacro()

# Builds one row, for the `type` that its caller has set.
macro(portable_variant source head_size kind queries keys kilobytes)
    read_switches(portable_switches ${source} ${head_size} ${kind} ${queries} ${keys} ${ARGN})
    string(APPEND switches ", PORTABLE = 1, VALUE_SIZE = 0, READS_EARLY = 0, SHARED_BYTES = ${kilobytes} * 1024")
    set(faults "${serialized}")
    set(prefix "")
    if(pass STREQUAL "DECODE" AND ADDRESSING STREQUAL "BY_INDEX")
        set(prefix index_)
    endif()
    add_row(portable_${source}_${prefix}${type}_d${head_size}_${kind}_${queries}x${keys} portable ${source} ${type}
        "${head_size}, ${queries}, ${keys}, 32 * ${WARPS}, ${RESIDENTS}, ${KIND}_KIND, ${ADDRESSING}, ${CONVERSION}, 0, ${kilobytes} * 1024")
endmacro()

include(${kernel_sources}/variants.cmake)
include(${kernel_sources}/portable/variants.cmake)
set(hopper_support 0)
set(portable_support 0)
foreach(family ${built_families})
    set(${family}_support exa_${family}_support_image)
    add_image(${family}_support ${family} support/support.cu "properties for exa_[^,]*, [1-9][0-9]* bytes spill")
endforeach()
add_custom_target(sample_kernels DEPENDS ${sample_images})
configure_file(${kernel_sources}/table.c.in ${kernel_table} @ONLY)
