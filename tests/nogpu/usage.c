/* The device memory of all the processes that one `run` has started (NOGPU_USAGE). Each has a row in a
 * shared table, and a lock on that row's number, which the system releases however the process ends. */
#include "nogpu.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

typedef size_t Row[MAX_GPUS][MAX_SLICES + 1];
static Row *table;
static int file = -1, own_row = -1;

static void open_table(void) {
    if (table) return;
    size_t bytes = MAX_PROCESSES * sizeof(Row);
    file = open(getenv("NOGPU_USAGE") ?: "", O_RDWR | O_CLOEXEC);
    if (file < 0) file = memfd_create("nogpu-usage", MFD_CLOEXEC); /* this process is on its own */
    if (ftruncate(file, bytes)) abort();
    table = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static struct flock lock_on(int row) { return (struct flock){.l_type = F_WRLCK, .l_start = row, .l_len = 1}; }
static size_t *entry(int row, Device *d) { return &table[row][d->gpu][d->parent ? d->slot + 1 : 0]; }

void charge(Device *d, ptrdiff_t bytes) {
    open_table();
    for (int row = 0; own_row < 0; row++) {
        if (row == MAX_PROCESSES) abort();
        struct flock claim = lock_on(row);
        if (!fcntl(file, F_SETLK, &claim)) memset(table[own_row = row], 0, sizeof(Row));
    }
    *entry(own_row, d) += bytes;
}

void forget_row(void) { own_row = -1; } /* a child does not inherit the lock on it */

int users_of(Device *d, User *out) {
    open_table();
    int count = 0;
    for (int row = 0; row < MAX_PROCESSES; row++) {
        size_t bytes = *entry(row, d);
        for (int s = 0; s < MAX_SLICES; s++) bytes += d->slices[s] ? *entry(row, d->slices[s]) : 0;
        struct flock holder = lock_on(row);
        if (bytes && row == own_row)
            out[count++] = (User){getpid(), bytes};
        else if (bytes && !fcntl(file, F_GETLK, &holder) && holder.l_type != F_UNLCK)
            out[count++] = (User){holder.l_pid, bytes};
    }
    return count;
}

size_t used(Device *d) {
    User users[MAX_PROCESSES];
    size_t bytes = 0;
    for (int i = users_of(d, users); i--;) bytes += users[i].bytes;
    return bytes < d->total ? bytes : d->total;
}
