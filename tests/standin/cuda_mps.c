/* A client of the stand-in MPS daemon in mps.py, and kernels, which only take time. */
#include "cuda.h"

#include <errno.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { ASSERT = 710, MPS_RPC_FAILURE = 806 };

static int connection = -1, lasting_error;
static bool has_kernels_in_flight;

static void say(const char *line) {
    if (connection >= 0) send(connection, line, strlen(line), MSG_NOSIGNAL);
}

/* A client that exits with kernels in flight does the same harm as one that is killed. */
static void say_idle(void) {
    if (!has_kernels_in_flight) say("idle\n");
}

/* The daemon sends only statuses, and a context that has had an error keeps it. */
static int listen_to_daemon(int flags) {
    int status;
    if (connection < 0 || lasting_error) return lasting_error;
    ssize_t size = recv(connection, &status, sizeof status, flags);
    if (size > 0) lasting_error = status;
    else if (!size || errno == ECONNRESET) lasting_error = MPS_RPC_FAILURE;
    return lasting_error;
}

int join_mps(void) {
    const char *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY");
    if (!pipes || connection >= 0) return lasting_error;
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control", pipes);
    int attempt = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    /* As the real one does, it goes on without a word if there is no daemon. */
    if (connect(attempt, (struct sockaddr *)&address, sizeof address)) return close(attempt);
    connection = attempt;
    say("client\n");
    TRY(listen_to_daemon(0));
    if (self) self->is_mps_client = true;
    return atexit(say_idle);
}

/* As after a failed assertion in a kernel, which the real driver reports at every later wait. */
void standin_fail_kernel(void) { lasting_error = ASSERT; }

int finish_kernels(void) {
    has_kernels_in_flight = false;
    return listen_to_daemon(MSG_DONTWAIT);
}

long long mps_limit(Line card) {
    char uuid[64];
    copy_text(card, "uuid", uuid, sizeof uuid);
    const char *entry = strstr(getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT") ?: "", uuid);
    return entry && connection >= 0 ? atoll(entry + strlen(uuid) + 1) << 20 : 1LL << 60;
}

int cuModuleLoadData(void **module) { ANSWER(module, &connection); }
int cuModuleGetFunction(void **function) { ANSWER(function, &connection); }

int cuLaunchKernel(void) {
    say("busy\n");
    has_kernels_in_flight = true;
    usleep(10000);
    return listen_to_daemon(MSG_DONTWAIT);
}
