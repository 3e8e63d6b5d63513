/* A server that makes a broker's system calls, and does none of its other work.
 *
 *   ceiling serve LISTENER BODY_BYTES [FILE [FOLLOWER...]]
 *   ceiling follow MASTER FILE
 *
 * LISTENER, FOLLOWER and MASTER are inherited sockets. Every request gets a success with a body of
 * BODY_BYTES. With a FILE, all that one turn of the loop read is first one group commit, here and on
 * each follower. The file is a ring that was written before, so no fdatasync has blocks to allocate.
 * It trusts its one client, the load generator.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_DESCRIPTORS = 256, BUFFER_BYTES = 16 << 20, RING_BYTES = 64 << 20 };

static struct connection {
    char *input, *output;
    size_t input_bytes, output_bytes;
} connections[MAX_DESCRIPTORS];

static struct {
    uint32_t size;
    char bytes[RING_BYTES];
} commit;

static long must(long result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static int open_ring(const char *path) {
    int file = must(open(path, O_WRONLY | O_CREAT, 0600), path);
    for (size_t written = 0; written < RING_BYTES;) written += must(write(file, commit.bytes, 4096), path);
    must(fsync(file), path);
    return file;
}

static void append_durably(int file) {
    static size_t end;
    if (end + commit.size > RING_BYTES) end = 0;
    end += must(pwrite(file, commit.bytes, commit.size, end), "pwrite");
    must(fdatasync(file), "fdatasync");
}

static uint32_t number_at(const char *bytes) {
    uint32_t number;
    memcpy(&number, bytes, 4);
    return ntohl(number);
}

/* Prepare an answer to each whole frame, and return the size of those frames. */
static size_t answer(struct connection *from, size_t body_bytes) {
    static const char header[] = "{\"code\":0,\"opaque\":0123456789}";
    const size_t header_bytes = sizeof header - 1, digits = 10;
    const uint32_t prefix[] = {htonl(4 + header_bytes + body_bytes), htonl(header_bytes)};
    size_t used = 0;
    while (used + 8 <= from->input_bytes && used + 4 + number_at(from->input + used) <= from->input_bytes) {
        char *frame = from->input + used, *out = from->output + from->output_bytes;
        char *opaque = memmem(frame + 8, number_at(frame + 4), "\"opaque\":", 9);
        memcpy(out, prefix, 8);
        memcpy(out + 8, header, header_bytes);
        memcpy(out + 8 + header_bytes - 1 - digits, opaque + 9, digits);
        from->output_bytes += 8 + header_bytes + body_bytes;
        used += 4 + number_at(frame);
    }
    return used;
}

static void watch(int poller, int descriptor) {
    struct epoll_event event = {EPOLLIN, {.fd = descriptor}};
    must(descriptor < MAX_DESCRIPTORS ? epoll_ctl(poller, EPOLL_CTL_ADD, descriptor, &event) : -1, "watch");
    struct connection *new = &connections[descriptor];
    if (!new->input) *new = (struct connection){malloc(BUFFER_BYTES), calloc(1, BUFFER_BYTES), 0, 0};
}

static void serve(int listener, size_t body_bytes, int file, char **followers) {
    struct epoll_event ready[MAX_DESCRIPTORS];
    int poller = must(epoll_create1(0), "epoll");
    for (watch(poller, listener);; commit.size = 0) {
        int count = epoll_wait(poller, ready, MAX_DESCRIPTORS, -1);
        for (int each = 0; each < count; each++) {
            int descriptor = ready[each].data.fd;
            struct connection *from = &connections[descriptor];
            if (descriptor == listener) {
                watch(poller, must(accept(listener, NULL, NULL), "accept"));
                continue;
            }
            long size = recv(descriptor, from->input + from->input_bytes, BUFFER_BYTES - from->input_bytes, 0);
            if (size <= 0) {
                from->input_bytes = 0;
                close(descriptor);
                continue;
            }
            from->input_bytes += size;
            size_t used = answer(from, body_bytes);
            if (file >= 0) {
                memcpy(commit.bytes + commit.size, from->input, used);
                commit.size += used;
            }
            from->input_bytes -= used;
            if (used) memmove(from->input, from->input + used, from->input_bytes);
        }
        if (commit.size) {
            char done;
            for (char **to = followers; *to; to++) must(send(atoi(*to), &commit, 4 + commit.size, 0), "send");
            append_durably(file);
            for (char **to = followers; *to; to++) must(recv(atoi(*to), &done, 1, 0) - 1, "a follower");
        }
        for (int each = 0; each < count; each++) {
            struct connection *to = &connections[ready[each].data.fd];
            if (to->output_bytes) must(send(ready[each].data.fd, to->output, to->output_bytes, 0), "send");
            to->output_bytes = 0;
        }
    }
}

static void follow(int master, int file) {
    while (recv(master, &commit.size, 4, MSG_WAITALL) == 4) {
        must(recv(master, commit.bytes, commit.size, MSG_WAITALL), "recv");
        append_durably(file);
        must(send(master, "", 1, 0), "send");
    }
}

int main(int count, char **words) {
    if (count < 4) return 2;
    if (!strcmp(words[1], "follow")) follow(atoi(words[2]), open_ring(words[3]));
    else serve(atoi(words[2]), atoi(words[3]), count > 4 ? open_ring(words[4]) : -1, words + (count > 4 ? 5 : 4));
    return 0;
}
