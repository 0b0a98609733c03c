#include "state.h"

#include <fcntl.h>
#include <sys/stat.h>

#define STATE_VARIABLE "STANDIN_STATE"

typedef struct {
    struct timespec written;
    Line lines[];
} State;

static State *load(const char *path) {
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0 || fstat(file, &status)) return NULL;
    char *text = calloc(status.st_size + 1, 1);
    int count = 0;
    for (ssize_t i = read(file, text, status.st_size); i > 0; i--) count += text[i - 1] == '\n';
    close(file);
    State *state = calloc(1, sizeof(State) + (count + 1) * sizeof(Line));
    state->written = status.st_mtim;
    for (int i = 0; i < count; i++) state->lines[i] = strsep(&text, "\n");
    return state;
}

/* Old states are never freed, so threads and forked children need no lock. */
Line *read_state(void) {
    static Line no_driver[] = {"\tinit_error=9\t", NULL};
    static State *_Atomic latest;
    const char *path = getenv(STATE_VARIABLE);
    struct stat status;
    if (!path || stat(path, &status)) return no_driver;
    State *state = latest;
    if (!state || memcmp(&state->written, &status.st_mtim, sizeof status.st_mtim))
        latest = state = load(path);
    return state ? state->lines : no_driver;
}

Line find_card(int index, int slice) {
    char start[48];
    int length = sprintf(start, "\tindex=%d\tslice=%d\t", index, slice);
    Line *card = read_state() + 1;
    while (*card && strncmp(*card, start, length)) card++;
    return *card;
}

const char *field(Line line, const char *key) {
    char label[48];
    int length = sprintf(label, "\t%s=", key);
    const char *found = line ? strstr(line, label) : NULL;
    return found ? found + length : "\t";
}

long long number(Line line, const char *key) { return atoll(field(line, key)); }

int numbers(Line line, const char *key, long long *values, int room) {
    char *rest = (char *)field(line, key);
    int count = 0;
    while (*rest != '\t' && count < room) values[count++] = strtoll(rest, &rest, 10);
    return count;
}

bool has_word(Line line, const char *key, const char *word) {
    for (const char *rest = field(line, key); *rest != '\t'; rest += *rest == ' ') {
        size_t length = strcspn(rest, " \t");
        if (length == strlen(word) && !strncmp(rest, word, length)) return true;
        rest += length;
    }
    return false;
}

void copy_text(Line line, const char *key, char *text, size_t room) {
    const char *value = field(line, key);
    snprintf(text, room, "%.*s", (int)strcspn(value, "\t"), value);
}

void log_call(const char *name) {
    char path[4096];
    if (!getenv(STATE_VARIABLE)) return;
    snprintf(path, sizeof path, "%s.calls", getenv(STATE_VARIABLE));
    int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    dprintf(file, "%s\n", name);
    close(file);
}
