# The kernels say where they want a fused multiply-add. One that the compiler chose could differ between the passes.
function(add_instruction_set name)
  target_sources(exattn_objects PRIVATE isa/${name}.c)
  set_property(SOURCE isa/${name}.c TARGET_DIRECTORY exattn_objects PROPERTY COMPILE_OPTIONS -ffp-contract=off ${ARGN})
endfunction()

target_sources(exattn_objects PRIVATE
  append.c backend.c block_mask.c cut.c dispatch.c convert.c lists.c merge.c plan.c pool.c quantize.c rescue.c
  schedule.c row_passes.c system.c threads.c)
add_instruction_set(plain)

# The compiler knows its target, which need not be this machine's.
include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" EXATTN_X86)
check_symbol_exists(__aarch64__ "" EXATTN_ARM)
if(EXATTN_X86)
  target_sources(exattn_objects PRIVATE features.c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
  add_instruction_set(amx ${avx512} -mavx512bf16)
elseif(EXATTN_ARM)
  add_instruction_set(neon)
endif()
