# Sets EXATTN_NVCC to NVIDIA's compiler, or to nothing in a build for the CPU alone, and EXATTN_CUDA_INCLUDE to the
# folder of cuda.h. Naming EXATTN_NVCC on the command line picks a compiler.
if(NOT EXATTN_CUDA)
    set(EXATTN_NVCC "")
    message(STATUS "exattn: building for the CPU alone, as EXATTN_CUDA is OFF")
    return()
endif()

set(capability "([89][0-9]|[1-9][0-9][0-9])")
if(NOT EXATTN_CUDA_ARCHITECTURES MATCHES "^${capability}(;${capability})*$")
    message(FATAL_ERROR "exattn: EXATTN_CUDA_ARCHITECTURES is \"${EXATTN_CUDA_ARCHITECTURES}\", "
        "but must be a list of numbers from 80 on, such as \"86;90\"")
endif()

function(is_recent_nvcc accepted nvcc)
    execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner)
    if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.9)
        set(${accepted} FALSE PARENT_SCOPE)
    endif()
endfunction()

# NVIDIA's compiler wheels unpack a toolkit into site-packages.
list(TRANSFORM python_path APPEND /nvidia/cu13/bin OUTPUT_VARIABLE wheel_folders)
find_program(EXATTN_NVCC nvcc VALIDATOR is_recent_nvcc PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin ${wheel_folders})

if(EXATTN_NVCC)
    # nvcc may be a link or a wrapper script, so only it knows where its toolkit lies.
    execute_process(COMMAND ${EXATTN_NVCC} --dryrun -E -x cu /dev/null ERROR_VARIABLE steps COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCH "INCLUDES=\"-I([^\"]+)\"" includes "${steps}")
    find_path(EXATTN_CUDA_INCLUDE cuda.h HINTS ${CMAKE_MATCH_1} REQUIRED)
    message(STATUS "exattn: building the GPU kernels with ${EXATTN_NVCC}")
elseif(EXATTN_CUDA STREQUAL "AUTO")
    set(EXATTN_NVCC "")
    message(NOTICE "exattn: nvcc 12.9 or later was not found, so this build is for the CPU alone")
else()
    message(FATAL_ERROR
        "exattn: EXATTN_CUDA is ON, but nvcc 12.9 or later was not found; put it on PATH or set EXATTN_NVCC")
endif()
