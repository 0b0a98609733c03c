/* The state that both stand-in libraries answer from. __init__.py writes it: a line for the
 * driver, then one for each card or MIG slice, each a run of "<tab>key=value" fields. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CUDA_VERSION 13000
#define WHOLE (-1) /* the slice number of a card itself */
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)

typedef const char *Line;

#pragma GCC visibility push(hidden)
/* The driver's line, then the cards', then NULL. Lines stay valid after the file changes. */
Line *read_state(void);
Line find_card(int index, int slice);

/* The value of a field. It ends at the next tab. */
const char *field(Line line, const char *key);
long long number(Line line, const char *key);
/* Reads a field of space-separated numbers, and returns how many there were. */
int numbers(Line line, const char *key, long long *values, int room);
bool has_word(Line line, const char *key, const char *word);
void copy_text(Line line, const char *key, char *text, size_t room);

void log_call(const char *name);
#pragma GCC visibility pop
