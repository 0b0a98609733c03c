#include "live.h"

#include <fcntl.h>
#include <sys/mman.h>

static int file;
static Live *table;

/* A forked child opens the file again, since it may have closed what it inherited. */
static bool open_table(void) {
    static pid_t opened_in;
    if (opened_in != getpid()) {
        char path[4096];
        snprintf(path, sizeof path, "%s.live", getenv("STANDIN_STATE") ?: "");
        file = open(path, O_RDWR | O_CLOEXEC);
        size_t size = MOST_LIVE * sizeof(Live);
        table = file < 0 ? NULL : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        opened_in = getpid();
    }
    return table;
}

/* A process locks the byte that has its row's number, and the kernel unlocks it at its end. */
static struct flock row_lock(int row) {
    return (struct flock){.l_type = F_WRLCK, .l_start = row, .l_len = 1};
}

Live *join_live(void) {
    for (int row = 0; row < MOST_LIVE && open_table(); row++) {
        struct flock lock = row_lock(row);
        if (fcntl(file, F_SETLK, &lock)) continue;
        table[row] = (Live){.pid = getpid()};
        return &table[row];
    }
    return NULL;
}

Live *live_process(int row) {
    struct flock lock = row_lock(row);
    if (!open_table() || !table[row].pid || fcntl(file, F_OFD_GETLK, &lock)) return NULL;
    return lock.l_type == F_UNLCK ? NULL : &table[row];
}

bool is_on_card(Live *process, Line card) {
    int index = number(card, "index");
    return process && process->state < CHECKPOINTED && index < MOST_CARDS && process->has_context[index];
}

long long free_memory(Line card, Live *except) {
    long long free = number(card, "free");
    for (int row = 0; row < MOST_LIVE && open_table(); row++) {
        Live *process = live_process(row);
        if (process != except && is_on_card(process, card)) free -= process->memory[number(card, "index")];
    }
    return free > 0 ? free : 0;
}
