/* Checkpointing, with the traps that were seen on an H100 with driver 580.
 *
 * As in the real driver, a thread inside the target process does the work. So a call hangs while
 * that process is stopped, and a step that has begun is finished even if its caller is killed. */
#include "cuda.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { GET_STATE, LOCK, CHECKPOINT, RESTORE, UNLOCK };
typedef struct { int status, state; } Reply;

Live *self;

/* Inside the target process */

void wait_while_locked(void) {
    while (self && self->state != RUNNING) usleep(2000);
}

void show_use(int ordinal, bool has_context) {
    Line card;
    if (!self || open_device(ordinal, &card)) return;
    self->has_context[number(card, "index")] = has_context;
    self->memory[number(card, "index")] = allocated[ordinal];
}

static bool has_room(void) {
    for (int index = 0; index < MOST_CARDS; index++)
        if (self->memory[index] > free_memory(find_card(index, WHOLE), self)) return false;
    return true;
}

/* A test makes this take as long as it needs, to act in the middle of a step. */
static void copy_memory(const char *step) {
    log_call(step);
    while (has_word(*read_state(), "stalled", step)) usleep(2000);
}

static int take_step(int step) {
    static const int needed[] = {
        [LOCK] = RUNNING, [CHECKPOINT] = LOCKED, [RESTORE] = CHECKPOINTED, [UNLOCK] = LOCKED};
    if (step == GET_STATE) return OK;
    if (self->state != needed[step]) return ILLEGAL_STATE;
    if (step == CHECKPOINT) {
        if (self->has_managed_memory) return NOT_SUPPORTED;
        copy_memory("cuCheckpointProcessCheckpoint");
    }
    if (step == RESTORE) {
        copy_memory("cuCheckpointProcessRestore");
        int status = self->has_imported_memory ? INVALID_VALUE : has_room() ? OK : OUT_OF_MEMORY;
        /* One failure is for good. */
        if (status) self->state = FAILED;
        TRY(status);
    }
    self->state = step == CHECKPOINT ? CHECKPOINTED : step == UNLOCK ? RUNNING : LOCKED;
    return OK;
}

/* An abstract address, which needs no file. */
static struct sockaddr_un address_of(int pid) {
    struct sockaddr_un address = {AF_UNIX};
    sprintf(address.sun_path + 1, "standin-cuda-%d", pid);
    return address;
}

static void *serve(void *listener) {
    self->driver_thread = gettid();
    for (;;) {
        int step, caller = accept4((long)listener, NULL, NULL, SOCK_CLOEXEC);
        if (read(caller, &step, sizeof step) == sizeof step) {
            int status = take_step(step);
            send(caller, &(Reply){status, self->state}, sizeof(Reply), MSG_NOSIGNAL);
        }
        close(caller);
    }
    return NULL;
}

void start_driver_thread(void) {
    if (!(self = join_live())) return;
    struct sockaddr_un address = address_of(getpid());
    long listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 8)) abort();
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&(pthread_t){0}, NULL, serve, (void *)listener);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    while (!self->driver_thread) usleep(100);
}

int cuIpcOpenMemHandle(void **block) {
    TRY(cuCtxSynchronize());
    if (self) self->has_imported_memory = true;
    ANSWER(block, &self);
}

/* Inside the calling process */

static int find_target(int pid, Live **target) {
    if (!has_called_init()) return NOT_INITIALIZED;
    if (number(*read_state(), "version") < 570) return NOT_SUPPORTED;
    for (int row = 0; row < MOST_LIVE; row++)
        if ((*target = live_process(row)) && (*target)->pid == pid) return OK;
    return NOT_INITIALIZED;
}

static int ask(int pid, int step, int *state) {
    TRY(find_target(pid, &(Live *){NULL}));
    struct sockaddr_un address = address_of(pid);
    Reply reply = {OPERATING_SYSTEM};
    int target = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (!connect(target, (struct sockaddr *)&address, sizeof address)) {
        send(target, &step, sizeof step, MSG_NOSIGNAL);
        TEMP_FAILURE_RETRY(read(target, &reply, sizeof reply));
    }
    close(target);
    if (state) *state = reply.state;
    return reply.status;
}

int cuCheckpointProcessLock(int pid, void *options) { return ask(pid, LOCK, NULL); }
int cuCheckpointProcessCheckpoint(int pid, void *options) { return ask(pid, CHECKPOINT, NULL); }
int cuCheckpointProcessRestore(int pid, void *options) { return ask(pid, RESTORE, NULL); }
int cuCheckpointProcessUnlock(int pid, void *options) { return ask(pid, UNLOCK, NULL); }

int cuCheckpointProcessGetState(int pid, int *state) {
    return number(*read_state(), "steps_only") ? NOT_SUPPORTED : ask(pid, GET_STATE, state);
}

int cuCheckpointProcessGetRestoreThreadId(int pid, int *thread) {
    if (number(*read_state(), "steps_only")) return NOT_SUPPORTED;
    Live *target;
    TRY(find_target(pid, &target));
    ANSWER(thread, target->driver_thread);
}
