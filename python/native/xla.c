// A call has one attribute, a string of words that each end in a space: the field of each operand, then of each result,
// then `field=bits` for each scalar, in decimal. XLA runs the handlers on its own threads, without the interpreter.
#include "xla.h"

#include <stdlib.h>
#include <string.h>
#include <xla/ffi/api/c_api.h>

#include "passes.h"

// By the last field that is used, since the header may be newer than the XLA that calls.
#define LACKS(size, type, field) ((size) < XLA_FFI_STRUCT_SIZE(type, field))

static XLA_FFI_Error *fail(const XLA_FFI_CallFrame *frame, XLA_FFI_Error_Code code, const char *message) {
    XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, .message = message, .errc = code};
    return frame->api->XLA_FFI_Error_Create(&error);
}

static XLA_FFI_Error *error_of(const XLA_FFI_CallFrame *frame, exa_status status) {
    switch (status) {
    case EXA_OK: return NULL;
    case EXA_UNSUPPORTED: return fail(frame, XLA_FFI_Error_Code_UNIMPLEMENTED, exa_last_error());
    case EXA_DEVICE_ERROR: return fail(frame, XLA_FFI_Error_Code_INTERNAL, exa_last_error());
    default: return fail(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, exa_last_error());
    }
}

static int32_t type_of(XLA_FFI_DataType type) {
    switch (type) {
    case XLA_FFI_DataType_F32: return EXA_FLOAT32;
    case XLA_FFI_DataType_F16: return EXA_FLOAT16;
    case XLA_FFI_DataType_BF16: return EXA_BFLOAT16;
    case XLA_FFI_DataType_F8E4M3FN: return EXA_FLOAT8_E4M3;
    case XLA_FFI_DataType_F8E5M2: return EXA_FLOAT8_E5M2;
    case XLA_FFI_DataType_F8E8M0FNU: return EXA_FLOAT8_E8M0;
    case XLA_FFI_DataType_S8: return EXA_INT8;
    case XLA_FFI_DataType_S32: return EXA_INT32;
    case XLA_FFI_DataType_S64: return EXA_INT64;
    case XLA_FFI_DataType_PRED: return EXA_BOOL;
    default: return 0;
    }
}

static bool describe_buffer(const XLA_FFI_Buffer *buffer, int32_t device, exa_tensor *tensor) {
    *tensor = (exa_tensor){.data = buffer->data, .type = type_of(buffer->dtype), .device = device};
    // JAX has no 64-bit integers by default, so a seed comes as two words.
    if (buffer->dtype == XLA_FFI_DataType_U32 && buffer->rank == 1 && buffer->dims[0] == 2) {
        tensor->type = EXA_INT64;
        return true;
    }
    if (!tensor->type || buffer->rank > EXA_MAX_RANK) return false;
    tensor->rank = (int32_t)buffer->rank;
    for (int32_t axis = 0; axis < tensor->rank; axis++) tensor->shape[axis] = buffer->dims[axis];
    return true;
}

// The operands, then the results. NULL for anything but a buffer.
static const XLA_FFI_Buffer *buffer_at(const XLA_FFI_CallFrame *frame, int64_t index) {
    int64_t result = index - frame->args.size;
    if (result < 0) return frame->args.types[index] == XLA_FFI_ArgType_BUFFER ? frame->args.args[index] : NULL;
    return frame->rets.types[result] == XLA_FFI_RetType_BUFFER ? frame->rets.rets[result] : NULL;
}

static bool read_frame(const XLA_FFI_CallFrame *frame, int32_t device, Call *call) {
    if (frame->attrs.size != 1 || frame->attrs.types[0] != XLA_FFI_AttrType_STRING) return false;
    const XLA_FFI_ByteSpan *text = frame->attrs.attrs[0];
    const int64_t buffers = frame->args.size + frame->rets.size;
    start_call(call);
    int64_t index = 0;
    for (const char *word = text->ptr, *end; word < text->ptr + text->len; word = end + 1, index++) {
        end = memchr(word, ' ', (size_t)(text->ptr + text->len - word));
        if (!end) return false;
        if (index < buffers) {
            exa_tensor *tensor = tensor_field(call, word, (size_t)(end - word));
            const XLA_FFI_Buffer *buffer = buffer_at(frame, index);
            if (!tensor || !buffer || !describe_buffer(buffer, device, tensor)) return false;
            continue;
        }
        const char *equals = memchr(word, '=', (size_t)(end - word));
        if (!equals || equals + 1 == end) return false;
        if (!set_scalar_field(call, word, (size_t)(equals - word), strtoull(equals + 1, NULL, 10))) return false;
    }
    finish_call(call);
    return index >= buffers;
}

static XLA_FFI_Error *run_on_cpu(const XLA_FFI_CallFrame *frame, const Call *call, exa_context *context) {
    context->workspace = malloc(context->workspace_size);
    if (!context->workspace) return fail(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "no memory for the workspace");
    exa_status status = run_pass(call, context);
    free(context->workspace);
    return error_of(frame, status);
}

// Freeing the workspace after the launch is safe: XLA hands it out again only in the order of its stream.
static XLA_FFI_Error *run_on_gpu(const XLA_FFI_CallFrame *frame, const Call *call, exa_context *context) {
    XLA_FFI_DeviceMemory_Allocate_Args taken = {XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, .ctx = frame->ctx,
                                                .size = context->workspace_size, .alignment = 1};
    XLA_FFI_Error *error = frame->api->XLA_FFI_DeviceMemory_Allocate(&taken);
    if (error) return error;
    context->workspace = taken.data;
    exa_status status = run_pass(call, context);
    XLA_FFI_DeviceMemory_Free_Args freed = {XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, .ctx = frame->ctx,
                                            .size = taken.size, .data = taken.data};
    error = frame->api->XLA_FFI_DeviceMemory_Free(&freed);
    return error ? error : error_of(frame, status);
}

static XLA_FFI_Error *attend(const XLA_FFI_CallFrame *frame, int32_t device, void *stream) {
    Call call;
    if (!read_frame(frame, device, &call))
        return fail(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, "this version of exattn did not make the call");
    exa_context context = {
        .size = sizeof context, .stream = stream, .spare_multiprocessors = call.spare_multiprocessors};
    size_t bytes;
    exa_status status = size_workspace(&call, &context, &bytes);
    if (status != EXA_OK) return error_of(frame, status);
    if (!bytes) return error_of(frame, run_pass(&call, &context));
    context.workspace_size = bytes;
    return device == EXA_CPU ? run_on_cpu(frame, &call, &context) : run_on_gpu(frame, &call, &context);
}

static XLA_FFI_Error *attend_on_cpu(const XLA_FFI_CallFrame *frame) { return attend(frame, EXA_CPU, NULL); }

static XLA_FFI_Error *attend_on_gpu(const XLA_FFI_CallFrame *frame) {
    XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, .ctx = frame->ctx};
    XLA_FFI_DeviceOrdinal_Get_Args device = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, .ctx = frame->ctx};
    XLA_FFI_Error *error = frame->api->XLA_FFI_Stream_Get(&stream);
    if (!error) error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device);
    return error ? error : attend(frame, EXA_CUDA(device.device_ordinal), stream.stream);
}

static XLA_FFI_Error *refuse_short_struct(const XLA_FFI_CallFrame *frame) {
    return fail(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, "this XLA is too old for exattn: install a newer jaxlib");
}

// XLA first calls a handler to ask about it. It refuses a version above its own, though nothing newer is used here.
static XLA_FFI_Error *answer_query(const XLA_FFI_CallFrame *frame) {
    if (LACKS(frame->extension_start->struct_size, XLA_FFI_Metadata_Extension, metadata))
        return refuse_short_struct(frame);
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    if (LACKS(metadata->struct_size, XLA_FFI_Metadata, traits)) return refuse_short_struct(frame);
    int minor = frame->api ? frame->api->api_version.minor_version : XLA_FFI_API_MINOR;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR,
                                                  minor < XLA_FFI_API_MINOR ? minor : XLA_FFI_API_MINOR};
    metadata->traits = 0; // a command buffer would outlive the workspace
    return NULL;
}

static XLA_FFI_Error *handle(const XLA_FFI_CallFrame *frame, XLA_FFI_Error *execute(const XLA_FFI_CallFrame *)) {
    if (LACKS(frame->struct_size, XLA_FFI_CallFrame, attrs)) return refuse_short_struct(frame);
    if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata)
        return answer_query(frame);
    if (frame->stage != XLA_FFI_ExecutionStage_EXECUTE)
        return fail(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, "exattn's handlers serve only the stage `execute`");
    return execute(frame);
}

static XLA_FFI_Error *handle_cpu(XLA_FFI_CallFrame *frame) { return handle(frame, attend_on_cpu); }
static XLA_FFI_Error *handle_gpu(XLA_FFI_CallFrame *frame) { return handle(frame, attend_on_gpu); }

static PyObject *capsule_of(XLA_FFI_Handler *handler) {
    union {
        XLA_FFI_Handler *function;
        void *object;
    } address = {handler};
    return PyCapsule_New(address.object, NULL, NULL);
}

PyObject *xla_handlers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return Py_BuildValue("{sNsN}", "cpu", capsule_of(handle_cpu), "CUDA", capsule_of(handle_gpu));
}
