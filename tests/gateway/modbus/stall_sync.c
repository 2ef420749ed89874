/* Preloaded into the gateway: fsync and fdatasync block while the file $STALL_FILE exists. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sync_after_stall(long call, int descriptor) {
    const char *stall_file = getenv("STALL_FILE");
    while (stall_file && access(stall_file, F_OK) == 0) {
        usleep(5000);
    }
    return syscall(call, descriptor);
}

int fsync(int descriptor) { return sync_after_stall(SYS_fsync, descriptor); }
int fdatasync(int descriptor) { return sync_after_stall(SYS_fdatasync, descriptor); }
