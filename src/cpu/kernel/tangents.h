#ifndef EXA_CPU_KERNEL_TANGENTS_H
#define EXA_CPU_KERNEL_TANGENTS_H

#define TANGENT_KERNELS                                                                                                \
    { NULL }

#endif
