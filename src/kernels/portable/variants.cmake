# The table of portable variants. Kinds and loaders are those of ../variants.cmake.
#
#   portable_variant(<source> <head size> <kind> <queries in a tile> <keys in a tile> <KB of shared memory> [SWITCH=value ...])
#
# Of the rows that serve a call equally well, a chip takes the largest that it can hold RESIDENTS times, or else the
# largest that fits. All chips have room for 96 KB, or for twice 48.
set(portable_switches
    WARPS=4
    WARPS_ACROSS=1 # that share the keys of a step's scores
    RESIDENTS=2    # CTAs on an SM, as far as registers go
    Q_STAGES=2     # buffers for Q and dO in the fused backward pass
    ADDRESSING=BY_STRIDE
    CONVERSION=NO_CONVERSION
)

foreach(type bf16 f16)
    foreach(kind masked dropped)
        # With 32 rows to a warp, each key that it reads from shared memory serves two products.
        portable_variant(forward 64 ${kind} 128 128 48)
        portable_variant(forward 128 ${kind} 128 64 64)
        portable_variant(forward 128 ${kind} 64 64 48)
        # dK and dV take half of the registers. At head size 64 that leaves room for a second block, whose products
        # hide the first one's exponentials; with one stage, an A100 holds both.
        portable_variant(backward_fused 64 ${kind} 64 128 80 WARPS_ACROSS=4 Q_STAGES=1)
        portable_variant(backward_fused 64 ${kind} 64 64 48 WARPS_ACROSS=2 Q_STAGES=1)
        portable_variant(backward_fused 128 ${kind} 64 128 160 WARPS=8 WARPS_ACROSS=4 RESIDENTS=1)
    endforeach()
    portable_variant(forward 256 masked 64 64 96)
    portable_variant(backward_fused 128 masked 64 64 80 WARPS_ACROSS=2 Q_STAGES=1)
    portable_variant(backward_fused 256 masked 64 64 144 WARPS=8 WARPS_ACROSS=2 RESIDENTS=1 Q_STAGES=1)

    # For batch invariance, prefill and decoding have the same general tiles.
    portable_variant(forward 128 general 64 64 48 ${gathers} RESIDENTS=3)
    portable_variant(decode 128 general 64 64 48 ${gathers} RESIDENTS=3)
    portable_variant(decode 128 general 64 64 48 ${indexes} RESIDENTS=3)
    portable_variant(backward_fused 64 general 64 128 96 WARPS=8 WARPS_ACROSS=4 RESIDENTS=1)
    portable_variant(backward_fused 128 general 64 64 80 WARPS_ACROSS=2 Q_STAGES=1)
endforeach()

# One sweep takes five products where two take seven. Its tiles of float32 fit up to head size 128.
set(type f32)
portable_variant(backward_fused 64 general 64 64 96 WARPS_ACROSS=2 Q_STAGES=1)
portable_variant(backward_fused 128 general 64 64 160 WARPS=8 WARPS_ACROSS=2 RESIDENTS=1 Q_STAGES=1)

# These stream their columns, and serve all that is left. They take longest to compile, and a call without a score
# function only branches past it, so few have a general row beside the scored one.
set(type f32)
portable_variant(forward 576 general 64 64 64 ${gathers})
foreach(type bf16 f16)
    portable_variant(backward_indexed 576 general 128 128 96 ${indexes} WARPS=8 WARPS_ACROSS=2)
endforeach()
foreach(type bf16 f16 f32)
    portable_variant(forward 576 scored 64 64 64 ${gathers})
    portable_variant(decode 576 scored 64 64 64 ${gathers})
    portable_variant(decode 576 scored 64 64 64 ${indexes})
    portable_variant(backward_indexed 576 scored 128 128 96 ${indexes} WARPS=8 WARPS_ACROSS=2)
    foreach(kind general scored hvp)
        portable_variant(backward_keys 576 ${kind} 64 64 64)
        portable_variant(backward_queries 576 ${kind} 64 64 64)
    endforeach()
    portable_variant(bias_gradient 576 scored 64 64 64)
    portable_variant(bias_gradient 576 hvp 64 64 64)
    portable_variant(backward_queries 576 jvp 64 64 64)
    portable_variant(table_gradient 576 scored 64 64 64)
    portable_variant(recount 576 scored 64 64 64)
endforeach()
