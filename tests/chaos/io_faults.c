/* An LD_PRELOAD library that makes system calls on the files of DIRECTORY/home fail, also in DuckDB, Arrow and deltalake.
 * The size of DIRECTORY/rates/TARGET is the number of calls per thousand that fail for that kind of file.
 * Each failure is appended to DIRECTORY/faults. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SHORT_WRITE = -1, PATH_BYTES = 4096 };
static const char HOME_PREFIX[] = DIRECTORY "/home/";
static const char *TARGETS[][2] = {
    {"data/", "table"}, {"jobs.duckdb.intake", "wal"}, {"jobs.duckdb.draft", "wal"}, {"jobs.duckdb", "database"},
    {".ledger", "ledger"}, {".msg", "log"}, {".object", "result"},
};

/* Return one of the three `errors` if a call on `path` is to fail, and otherwise 0. */
static int select_fault(const char *path, const int errors[3]) {
    if (strncmp(path, HOME_PREFIX, sizeof HOME_PREFIX - 1)) return 0;
    for (size_t index = 0; index < sizeof TARGETS / sizeof *TARGETS; index++) {
        if (!strstr(path + sizeof HOME_PREFIX - 1, TARGETS[index][0])) continue;
        char text[PATH_BYTES];
        struct stat rate;
        unsigned samples[2];
        snprintf(text, sizeof text, "%s/rates/%s", DIRECTORY, TARGETS[index][1]);
        if (getrandom(samples, sizeof samples, 0) < 0 || stat(text, &rate) || samples[0] % 1000 >= rate.st_size) return 0;
        int error = errors[samples[1] % 3];
        int record = syscall(SYS_openat, AT_FDCWD, DIRECTORY "/faults", O_WRONLY | O_APPEND | O_CLOEXEC, 0);
        const char *name = error == SHORT_WRITE ? "short-write" : strerrorname_np(error);
        syscall(SYS_write, record, text, snprintf(text, sizeof text, "%s %s\n", name, TARGETS[index][1]));
        close(record);
        return errno = error;
    }
    return 0;
}

static int select_descriptor_fault(int descriptor, const int errors[3]) {
    char link[32], path[PATH_BYTES] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) < 0 ? 0 : select_fault(path, errors);
}

/* Return whether a write to `descriptor` is to fail. A short write halves `size` instead. */
static int inject_write_fault(int descriptor, size_t *size) {
    int error = select_descriptor_fault(descriptor, (int[]){ENOSPC, EIO, *size > 1 ? SHORT_WRITE : ENOSPC});
    if (error == SHORT_WRITE) *size /= 2;
    return error > 0;
}

ssize_t write(int descriptor, const void *data, size_t size) {
    return inject_write_fault(descriptor, &size) ? -1 : syscall(SYS_write, descriptor, data, size);
}

ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset) {
    return inject_write_fault(descriptor, &size) ? -1 : syscall(SYS_pwrite64, descriptor, data, size, offset);
}

int fsync(int descriptor) {
    return select_descriptor_fault(descriptor, (int[]){ENOSPC, EIO, EIO}) ? -1 : syscall(SYS_fsync, descriptor);
}

int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    int mode = va_arg(arguments, int);
    va_end(arguments);
    if (select_fault(path, (int[]){EMFILE, EIO, flags & O_CREAT ? ENOSPC : EMFILE})) return -1;
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t pwrite64(int, const void *, size_t, off64_t) __attribute__((alias("pwrite")));
int fdatasync(int) __attribute__((alias("fsync")));
int open64(const char *, int, ...) __attribute__((alias("open")));
