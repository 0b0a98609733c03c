/* A stand-in libcuda.so.1: start-up, the mask, and device properties. */
#include "cuda.h"

#include <dlfcn.h>
#include <pthread.h>

static Line visible[MOST_DEVICES];
static int visible_count, init_status;
static pid_t initialized_in;

int ready(void) { return initialized_in == getpid() && !init_status ? OK : NOT_INITIALIZED; }

bool has_called_init(void) { return initialized_in == getpid(); }

int open_device(int ordinal, Line *card) {
    TRY(ready());
    if (ordinal < 0 || ordinal >= visible_count) return INVALID_DEVICE;
    *card = find_card(number(visible[ordinal], "index"), number(visible[ordinal], "slice"));
    return *card ? OK : DEVICE_UNAVAILABLE;
}

/* Start-up */

/* The devices in CUDA's order, before the mask. A MIG card appears as its slices. */
static int enumerate(Line *devices) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_speed = !order || strcmp(order, "PCI_BUS_ID");
    int count = 0;
    for (Line *card = read_state() + 1; *card && count < MOST_DEVICES; card++) {
        if (*field(*card, "fault") != '\t' || number(*card, "slices")) continue;
        int place = count++;
        for (; by_speed && place && number(devices[place - 1], "speed") < number(*card, "speed"); place--)
            devices[place] = devices[place - 1];
        devices[place] = *card;
    }
    return count;
}

static bool is_uuid(const char *entry) {
    return !strncmp(entry, "GPU-", 4) || !strncmp(entry, "MIG-", 4);
}

static Line match_index(const char *entry, Line *devices, int count) {
    char *end;
    long index = strtol(entry, &end, 10);
    return end != entry && index >= 0 && index < count ? devices[index] : NULL;
}

/* A unique prefix is enough, and what follows a whole UUID is ignored. */
static Line match_uuid(const char *entry, Line *devices, int count) {
    size_t length = strnlen(entry, 40);
    Line found = NULL;
    for (int i = 0; i < count && is_uuid(entry) && length > 4; i++) {
        if (has_word(devices[i], "aliases", entry)) return devices[i];
        const char *uuid = field(devices[i], "uuid");
        if (*entry != *uuid || strncasecmp(entry, uuid, length)) continue;
        if (found) return NULL;
        found = devices[i];
    }
    return found;
}

static int apply_mask(char *mask, Line *devices, int count) {
    Line (*match)(const char *, Line *, int) = is_uuid(mask) ? match_uuid : match_index;
    for (Line device; mask && (device = match(strsep(&mask, ","), devices, count));) {
        for (int i = 0; i < visible_count; i++)
            if (visible[i] == device) return INVALID_DEVICE;
        visible[visible_count++] = device;
    }
    return OK;
}

/* Before R570, a MIG slice hides all other devices. Later, only those of its own GPU instance. */
static void apply_mig_limits(void) {
    int kept = 0;
    for (int i = 0; i < visible_count; i++) {
        Line device = visible[i];
        bool is_slice = number(device, "slice") != WHOLE, is_hidden = false;
        if (is_slice && number(*read_state(), "version") < 570) {
            visible[0] = device, visible_count = 1;
            return;
        }
        for (int j = 0; is_slice && j < kept; j++)
            is_hidden |= number(visible[j], "index") == number(device, "index") &&
                         number(visible[j], "gpu_instance") == number(device, "gpu_instance");
        if (!is_hidden) visible[kept++] = device;
    }
    visible_count = kept;
}

static int choose_devices(void) {
    int nvml_error = number(*read_state(), "init_error");
    if (nvml_error) return nvml_error == 18 ? SYSTEM_DRIVER_MISMATCH : NO_DEVICE;
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    Line devices[MOST_DEVICES];
    if (mask) TRY(apply_mask(strdupa(mask), devices, enumerate(devices)));
    else visible_count = enumerate(visible);
    apply_mig_limits();
    return visible_count ? OK : NO_DEVICE;
}

static void initialize(void) {
    log_call("cuInit");
    init_status = choose_devices();
    initialized_in = getpid();
    if (!init_status) start_driver_thread();
}

int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialize);
    return initialized_in == getpid() ? init_status : NOT_INITIALIZED;
}

int cuDriverGetVersion(int *version) { ANSWER(version, CUDA_VERSION); }

/* Bindings that find no symbol go on, and raise when it is called. */
int cuGetProcAddress_v2(const char *name, void **address, int version, size_t flags, int *missing) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char second_version[256];
    snprintf(second_version, sizeof second_version, "%s_v2", name);
    if (!(*address = dlsym(self, name))) *address = dlsym(self, second_version);
    if (missing) *missing = !*address;
    return OK;
}

int cuGetErrorName(int status, const char **name) {
#define NAME(error) case error: ANSWER(name, "CUDA_ERROR_" #error)
    switch (status) {
        case OK: ANSWER(name, "CUDA_SUCCESS");
        NAME(INVALID_VALUE); NAME(OUT_OF_MEMORY); NAME(NOT_INITIALIZED); NAME(DEVICE_UNAVAILABLE);
        NAME(NO_DEVICE); NAME(INVALID_DEVICE); NAME(INVALID_CONTEXT); NAME(ECC_UNCORRECTABLE);
        NAME(NOT_FOUND); NAME(CONTEXT_IS_DESTROYED); NAME(NOT_SUPPORTED);
        NAME(SYSTEM_DRIVER_MISMATCH);
    }
    return INVALID_VALUE;
}

int cuGetErrorString(int status, const char **text) { return cuGetErrorName(status, text); }

/* Devices */

int cuDeviceGetCount(int *count) { TRY(ready()); ANSWER(count, visible_count); }
int cuDeviceGet(int *device, int ordinal) { CARD(ordinal); ANSWER(device, ordinal); }

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    CARD(device);
    const char *digits = field(card, "uuid") + 4;
    for (int i = 0; i < 16; i++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", &bytes[i]);
    }
    return OK;
}

int cuDeviceGetName(char *text, int room, int device) {
    CARD(device);
    copy_text(card, "name", text, room);
    return OK;
}

int cuDeviceGetPCIBusId(char *text, int room, int device) {
    CARD(device);
    snprintf(text, room, "0000:%02llX:00.0", number(card, "bus"));
    return OK;
}

int cuDeviceTotalMem(size_t *bytes, int device) {
    CARD(device);
    ANSWER(bytes, number(card, "total") - number(card, "reserved"));
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    CARD(device);
    long long pairs[512];
    for (int i = numbers(card, "attributes", pairs, 512) - 2; i >= 0; i -= 2)
        if (pairs[i] == attribute) ANSWER(value, pairs[i + 1]);
    return INVALID_VALUE;
}

/* Peers are cards that are linked to each other, or both to a switch. */
int cuDeviceCanAccessPeer(int *can, int device, int other) {
    CARD(device);
    Line peer;
    TRY(open_device(other, &peer));
    char index[16];
    copy_text(peer, "index", index, sizeof index);
    bool switched = number(card, "nvswitch") && number(peer, "nvswitch");
    ANSWER(can, device != other && (switched || has_word(card, "links", index)));
}
