#include "engine/trace/nvtx.h"

#if __has_include(<nvtx3/nvToolsExt.h>)

#include <nvtx3/nvToolsExt.h>
#include <stdbool.h>

static const char *const NAMES[NVTX_RANGE_COUNT] = {
    [NVTX_STEP] = "step",
    [NVTX_LAYER] = "layer",
    [NVTX_ALL_REDUCE] = "all_reduce",
    [NVTX_ALL_GATHER] = "all_gather",
};

static bool registered;
static nvtxDomainHandle_t domain;
static nvtxStringHandle_t names[NVTX_RANGE_COUNT];

static void register_names(void) {
    domain = nvtxDomainCreateA("rankscope");
    for (int range = 0; range < NVTX_RANGE_COUNT; range++) {
        names[range] = nvtxDomainRegisterStringA(domain, NAMES[range]);
    }
    registered = true;
}

void nvtx_push(enum nvtx_range range, int64_t number) {
    if (!registered) {
        register_names();
    }
    nvtxEventAttributes_t attributes = {
        .version = NVTX_VERSION,
        .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
        .payloadType = NVTX_PAYLOAD_TYPE_INT64,
        .payload.llValue = number,
        .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
        .message.registered = names[range],
    };
    nvtxDomainRangePushEx(domain, &attributes);
}

void nvtx_pop(void) {
    nvtxDomainRangePop(domain);
}

#else

void nvtx_push(enum nvtx_range range, int64_t number) {
    (void)range;
    (void)number;
}

void nvtx_pop(void) {
}

#endif
