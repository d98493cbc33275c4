#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[512];

exa_status exa_fail(exa_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

const char *exa_last_error(void) { return message; }

const char *exa_type_name(int32_t type) {
    static const char *const names[] = {
        [EXA_FLOAT32] = "float32",
        [EXA_FLOAT16] = "float16",
        [EXA_BFLOAT16] = "bfloat16",
        [EXA_INT32] = "int32",
        [EXA_INT64] = "int64",
        [EXA_BOOL] = "bool",
        [EXA_FLOAT8_E4M3] = "float8_e4m3",
        [EXA_FLOAT8_E5M2] = "float8_e5m2",
        [EXA_INT8] = "int8",
        [EXA_FLOAT8_E8M0] = "float8_e8m0",
    };
    return type >= EXA_FLOAT32 && type <= EXA_FLOAT8_E8M0 ? names[type] : "unknown";
}
