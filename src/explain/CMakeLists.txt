target_sources(exattn_objects PRIVATE cpu.c gpu.c traffic.c)
