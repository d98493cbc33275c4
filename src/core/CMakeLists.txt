target_sources(exattn_objects PRIVATE
    api.c check_block_mask.c check_encoding.c check_merge.c check_numbers.c check_problem.c check_scales.c
    check_score.c check_struct.c check_tangents.c check_values.c error.c faults.c operand.c overlap.c score_compiler.c
    score_form.c)
