# The table of kernel variants. Each row is built for bfloat16 and for float16.
#
#   variant(<source in hopper/> <head size> <kind> <queries in a tile> <keys in a tile> [SWITCH=value ...])
#
# The plain kind has lengths, packing, windows and sinks. The masked kind adds key ranges and masks, which only steps on
# an edge read. To that, the capped kind adds a soft cap and the dropped kind dropout. The general kind tests every score
# option at run time, and serves wherever another kind has no row. The biased kind is the same, but loads its bias by
# TMA. The formed kind is the masked one with a simple score function, and the scored kind the general one with any
# score function. The jvp and hvp kinds sum tangents in place of gradients. The switches, with their defaults:
set(default_switches
    VALUE_SIZE=0   # if it is less than the head size
    WARPGROUPS=2       # consumer warpgroups
    RESIDENTS=1    # CTAs on an SM
    Q_STAGES=1     # buffers for Q, and in the backward pass for dO
    K_STAGES=2
    V_STAGES=2
    HELD_K_STEPS=0  # 16-column pieces of the tile that stays (Q, or K and V) that are kept in registers
    PING_PONG=1        # warpgroups take turns at the tensor cores
    LATE_GUARD=0   # skip the row maximum, and mend the rare block whose weights came out too large
    WRITERS=2      # warps that add dQ to its sums
    READS_EARLY=0  # a fused backward step reads statistics and awaits dS before their use, as products slow shared memory
    TILES=4        # of 64 rows in shared memory, in a kernel without a pipeline
    # How rows are found. BY_TMA: through a tensor map, which in the forward pass may be that of a pool of pages.
    # BY_STRIDE: evenly spaced, by cp.async. BY_GATHER: lanes look up each row, so it may lie in any page. BY_INDEX:
    # likewise, but a tile is one token's heads, and its keys are those that the token names.
    ADDRESSING=BY_TMA
    # How they are converted. ANY_CONVERSION: loading warps dequantize whatever has 8 bits. BYTE_CONVERSION: 8-bit K and V
    # become float16 in registers. FP8_SCORES: e4m3 Q and K go to the tensor cores as they are, and V has the row's type.
    # FP8_CONVERSION: likewise, but warps widen an e4m3 V; such a row is built once.
    CONVERSION=NO_CONVERSION
)

set(gathers ADDRESSING=BY_GATHER CONVERSION=ANY_CONVERSION)
set(indexes ADDRESSING=BY_INDEX CONVERSION=ANY_CONVERSION)

# Some kinds of the next rows have switches of their own. A soft cap needs turns: see CAPS_IN_TURN.
set(forward_64_capped PING_PONG=1)
# Dropout gains a tenth from the registers that Q would take.
set(forward_128_dropped HELD_K_STEPS=0 Q_STAGES=2 K_STAGES=2)
# Adding to dQ and releasing it takes a writer nearly a whole step. A third gains 3 to 12% in long walks, but loses at
# head size 64.
set(third_writer WRITERS=3 READS_EARLY=1)
set(backward_128_plain ${third_writer})
set(backward_128_masked ${third_writer})
foreach(kind plain masked capped dropped)
    # 128 keys are the most whose scores fit the registers beside Q and the output.
    variant(forward 64 ${kind} 128 128 LATE_GUARD=1 HELD_K_STEPS=4 K_STAGES=4 V_STAGES=4 PING_PONG=0 ${forward_64_${kind}})
    variant(forward 128 ${kind} 128 128 LATE_GUARD=1 HELD_K_STEPS=8 K_STAGES=3 ${forward_128_${kind}})
    # As many rows as make a warpgroup's dQ 64 x 64. Shared memory is then full.
    variant(backward_fused 64 ${kind} 128 128 Q_STAGES=2 PING_PONG=0)
    variant(backward_fused 128 ${kind} 64 128 Q_STAGES=2 PING_PONG=0 ${backward_128_${kind}})
endforeach()
# At this head size the exponentials take as long as the products, and a third warpgroup hides them better.
variant(forward 64 plain 192 128 LATE_GUARD=1 WARPGROUPS=3 Q_STAGES=2 K_STAGES=4 V_STAGES=3)

# Sizes between the powers of two keep the tiles of 128, and multiply fewer of their columns.
foreach(size 80 96)
    math(EXPR pieces "${size} / 16")
    variant(forward ${size} plain 128 128 LATE_GUARD=1 HELD_K_STEPS=${pieces} K_STAGES=3)
    variant(backward_fused ${size} plain 64 128 Q_STAGES=2 PING_PONG=0 ${third_writer})
endforeach()
# Q, two buffers of K and two of V fill shared memory. dK and dV together are too large for one sweep.
variant(forward 192 plain 128 128 VALUE_SIZE=128 LATE_GUARD=1)
variant(backward_keys 192 plain 64 64 VALUE_SIZE=128 Q_STAGES=2 K_STAGES=1 PING_PONG=0 HELD_K_STEPS=8)
variant(backward_queries 192 plain 128 64 VALUE_SIZE=128 K_STAGES=3 V_STAGES=3)

foreach(kind plain masked)
    # The output takes half of the registers and Q a quarter of shared memory.
    variant(forward 256 ${kind} 128 64 LATE_GUARD=1)
    # One gradient fills a warpgroup's registers, so the backward pass takes two sweeps.
    variant(backward_keys 256 ${kind} 64 64 Q_STAGES=2 K_STAGES=1 PING_PONG=0 HELD_K_STEPS=8)
    variant(backward_queries 256 ${kind} 128 64 V_STAGES=1)
endforeach()

# Both warpgroups compute the same scores. Q leaves room for two buffers each of so many keys and values.
variant(forward 512 plain 64 32)
# Two steps' rows fit only if half of each tile that stays lies in registers alone.
variant(backward_keys 512 plain 32 64 Q_STAGES=2 K_STAGES=1 PING_PONG=0 HELD_K_STEPS=16)
variant(backward_queries 512 plain 64 32 PING_PONG=0 HELD_K_STEPS=16)

# The same tiles. A step's bias takes the registers that Q had.
foreach(kind general scored)
    variant(forward 64 ${kind} 128 128 Q_STAGES=2 K_STAGES=3 V_STAGES=3)
    variant(forward 128 ${kind} 128 128 Q_STAGES=2)
    variant(forward 256 ${kind} 128 64)
    variant(backward_fused 64 ${kind} 128 128 Q_STAGES=2)
    variant(backward_fused 128 ${kind} 64 128 Q_STAGES=2)
    variant(backward_keys 256 ${kind} 64 64 Q_STAGES=2 K_STAGES=1 PING_PONG=0)
    variant(backward_queries 256 ${kind} 128 64 V_STAGES=1)
endforeach()
variant(forward 64 biased 128 128 Q_STAGES=2 K_STAGES=3 V_STAGES=3)
variant(forward 128 biased 128 128) # the bias takes Q's second buffer

# A step's terms take the registers that Q had.
variant(forward 64 formed 128 128 LATE_GUARD=1 Q_STAGES=2 K_STAGES=3 V_STAGES=3)
variant(forward 128 formed 128 128 LATE_GUARD=1 Q_STAGES=2)
variant(backward_fused 64 formed 128 128 Q_STAGES=2 PING_PONG=0)
variant(backward_fused 128 formed 64 128 Q_STAGES=2 PING_PONG=0 WRITERS=3)

# Each tile but dO has its tangent beside it.
variant(backward_queries 64 jvp 128 64 Q_STAGES=2 K_STAGES=4 V_STAGES=4)
variant(backward_queries 128 jvp 128 64 V_STAGES=3 PING_PONG=0)
variant(backward_queries 64 hvp 128 64 Q_STAGES=2 K_STAGES=4 V_STAGES=3)
variant(backward_queries 128 hvp 128 64)
foreach(size 64 128)
    variant(backward_keys ${size} hvp 64 64 Q_STAGES=2 K_STAGES=1 PING_PONG=0)
endforeach()

# Tiny pages, and caches that must be widened. The loading warps take the registers that Q had.
variant(forward 64 masked 128 128 ${gathers} LATE_GUARD=1 Q_STAGES=2 K_STAGES=4 V_STAGES=4)
variant(forward 128 masked 128 128 ${gathers} LATE_GUARD=1 K_STAGES=3)
variant(forward 256 masked 128 64 ${gathers})
# For batch invariance, all general variants of a head size have the same keys in a tile, in prefill and in decoding.
variant(forward 64 general 128 128 ${gathers} Q_STAGES=2 K_STAGES=3 V_STAGES=3)
variant(forward 128 general 128 128 ${gathers} Q_STAGES=2)
variant(forward 256 general 128 64 ${gathers})

# As many keys and blocks as fill the registers with loads in flight: up to 64 KB on an SM.
variant(decode_thin 64 plain 16 128 ADDRESSING=BY_GATHER RESIDENTS=2)
variant(decode_thin 128 plain 16 64 ADDRESSING=BY_GATHER RESIDENTS=2)
foreach(kind plain general)
    variant(decode_thin 64 ${kind} 16 128 ADDRESSING=BY_GATHER CONVERSION=BYTE_CONVERSION RESIDENTS=3)
    variant(decode_thin 128 ${kind} 16 128 ADDRESSING=BY_GATHER CONVERSION=BYTE_CONVERSION RESIDENTS=2)
endforeach()

# One warpgroup keeps up with memory. Shared memory goes to keys in flight.
macro(decode_variants kind)
    variant(decode 64 ${kind} 64 128 ${ARGN} WARPGROUPS=1 PING_PONG=0 Q_STAGES=2 K_STAGES=4 V_STAGES=4)
    variant(decode 128 ${kind} 64 128 ${ARGN} WARPGROUPS=1 PING_PONG=0 Q_STAGES=2 K_STAGES=3 V_STAGES=3)
    variant(decode 256 ${kind} 64 64 ${ARGN} WARPGROUPS=1 PING_PONG=0 K_STAGES=3 V_STAGES=3)
endmacro()
decode_variants(plain ${gathers})
decode_variants(general ${gathers})
decode_variants(plain ${indexes})

# With fewer keys, reading Q from shared memory would take longer than the product. Q and two buffers then fill it.
foreach(kind plain general)
    variant(decode_latent 576 ${kind} 64 64 ${gathers} PING_PONG=0)
    variant(decode_latent 576 ${kind} 64 64 ${indexes} PING_PONG=0)
endforeach()
foreach(addressing BY_GATHER BY_INDEX)
    variant(decode_latent_thin 576 plain 16 32 ADDRESSING=${addressing} CONVERSION=BYTE_CONVERSION RESIDENTS=2)
endforeach()

# A buffer of K also holds the 8-bit V, and a third keeps their loading ahead.
# At head size 128, the dequantizing warps take the registers that Q had.
variant(forward 64 masked 128 128 CONVERSION=FP8_CONVERSION LATE_GUARD=1 HELD_K_STEPS=2 K_STAGES=3 V_STAGES=3 PING_PONG=0)
variant(forward 128 masked 128 128 CONVERSION=FP8_CONVERSION LATE_GUARD=1 Q_STAGES=2 K_STAGES=3 PING_PONG=0)
variant(forward 256 masked 128 64 CONVERSION=FP8_CONVERSION V_STAGES=3)
variant(forward 64 masked 128 128 CONVERSION=FP8_SCORES LATE_GUARD=1 HELD_K_STEPS=2 K_STAGES=4 V_STAGES=4 PING_PONG=0)
foreach(kind plain masked)
    variant(forward 128 ${kind} 128 128 CONVERSION=FP8_SCORES LATE_GUARD=1 Q_STAGES=2 K_STAGES=3 V_STAGES=3 PING_PONG=0)
endforeach()
variant(forward 256 masked 128 64 CONVERSION=FP8_SCORES LATE_GUARD=1 K_STAGES=3 V_STAGES=3)

# One warpgroup and no pipeline, so that several blocks share an SM.
foreach(size 64 128 256)
    variant(bias_gradient ${size} general 64 64 WARPGROUPS=0)
    variant(recount ${size} scored 64 64 WARPGROUPS=0)
endforeach()
variant(table_gradient 128 formed 64 64 WARPGROUPS=0 RESIDENTS=3)
variant(table_gradient 128 scored 64 64 WARPGROUPS=0 RESIDENTS=3)
variant(table_gradient 256 scored 64 64 WARPGROUPS=0)
# Likewise, with mma.sync. They hold as many CTAs as their registers allow.
set(short general 64 64 WARPGROUPS=0 ADDRESSING=BY_STRIDE)
variant(short_forward 32 ${short} TILES=3 RESIDENTS=5)
variant(short_forward 64 ${short} TILES=3 RESIDENTS=5)
variant(short_forward 128 ${short} TILES=3 RESIDENTS=4)
variant(short_backward 32 ${short} TILES=6 RESIDENTS=3)
variant(short_backward 64 ${short} TILES=6 RESIDENTS=3)
variant(short_backward 128 ${short} TILES=5 RESIDENTS=2)
