#include "parallel/watchdog/links.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/process.h"

enum { MAX_ADDRESSES = 64, PATIENCE_S = 20 };

/* Where rank 0 listens. The secrets travel by MPI, so only a rank can be taken for one. */
typedef struct {
    uint64_t greeting, welcome;
    int count;
    struct sockaddr_storage addresses[MAX_ADDRESSES];
    bool loopback[MAX_ADDRESSES];
} offer;

typedef struct {
    uint64_t secret;
    int64_t rank;
} greeting;

bool ls_link_send(int socket, const void *message, size_t bytes) {
    return TEMP_FAILURE_RETRY(send(socket, message, bytes, MSG_NOSIGNAL)) == (ssize_t)bytes;
}

bool ls_link_receive(int socket, void *message, size_t bytes) {
    return TEMP_FAILURE_RETRY(recv(socket, message, bytes, MSG_WAITALL)) == (ssize_t)bytes;
}

bool ls_link_is_unacknowledged(int socket) {
    int bytes = 0;
    return poll(&(struct pollfd){.fd = socket, .events = POLLRDHUP}, 1, 0) == 0 &&
           ioctl(socket, SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

static void tune(int link) {
    const struct timeval second = {1, 0};
    fcntl(link, F_SETFL, 0);
    setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(link, SOL_SOCKET, SO_RCVTIMEO, &second, sizeof second);
    setsockopt(link, SOL_SOCKET, SO_SNDTIMEO, &second, sizeof second);
}

static void close_all(const struct pollfd *sockets, int count) {
    for (int i = 0; i < count; i++)
        if (sockets[i].fd >= 0)
            close(sockets[i].fd);
}

static socklen_t address_bytes(const struct sockaddr *address) {
    return address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

static bool is_usable(const struct ifaddrs *interface, bool one_node) {
    const struct sockaddr *address = interface->ifa_addr;
    if (!address || !(interface->ifa_flags & IFF_UP) ||
        (one_node && !(interface->ifa_flags & IFF_LOOPBACK)))
        return false;
    return address->sa_family == AF_INET ||
           (address->sa_family == AF_INET6 &&
            !IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)address)->sin6_addr));
}

static bool listen_for_ranks(const ls_rank_info *self, offer *made, struct pollfd *listeners,
                             ls_error *error) {
    struct ifaddrs *interfaces = NULL;
    getifaddrs(&interfaces);
    for (const struct ifaddrs *each = interfaces; each && made->count < MAX_ADDRESSES;
         each = each->ifa_next) {
        if (!is_usable(each, self->node_ranks == self->ranks))
            continue;
        struct sockaddr *bound = (struct sockaddr *)&made->addresses[made->count];
        socklen_t bytes = address_bytes(each->ifa_addr);
        int fd = socket(each->ifa_addr->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (bind(fd, each->ifa_addr, bytes) == 0 && listen(fd, SOMAXCONN) == 0 &&
            getsockname(fd, bound, &bytes) == 0) {
            made->loopback[made->count] = each->ifa_flags & IFF_LOOPBACK;
            listeners[made->count++] = (struct pollfd){.fd = fd, .events = POLLIN};
        } else {
            close(fd);
        }
    }
    freeifaddrs(interfaces);
    return (made->count > 0 ||
            ls_fail(error, "rank 0 has no network interface to listen on; is loopback up?")) &&
           ls_random_bytes(&made->greeting, sizeof made->greeting, error) &&
           ls_random_bytes(&made->welcome, sizeof made->welcome, error);
}

/* Returns how many ranks that has added. */
static int accept_rank(const offer *made, int listener, int ranks, int *sockets) {
    int link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (link < 0)
        return 0;
    tune(link);
    greeting heard;
    if (ls_link_receive(link, &heard, sizeof heard) && heard.secret == made->greeting &&
        heard.rank > 0 && heard.rank < ranks && sockets[heard.rank] < 0 &&
        ls_link_send(link, &made->welcome, sizeof made->welcome)) {
        sockets[heard.rank] = link;
        return 1;
    }
    close(link);
    return 0;
}

/* A rank that does not come says so itself. */
static void accept_ranks(const offer *made, struct pollfd *listeners, int ranks, int *sockets) {
    double deadline_s = ls_seconds() + PATIENCE_S;
    for (int missing = ranks - 1; missing > 0 && ls_seconds() < deadline_s;)
        for (int i = 0, ready = poll(listeners, made->count, 100); ready > 0 && i < made->count;
             i++)
            missing -=
                listeners[i].revents ? accept_rank(made, listeners[i].fd, ranks, sockets) : 0;
}

static bool greet(const offer *made, int link, int rank, double deadline_s) {
    tune(link);
    uint64_t welcome = 0;
    return ls_link_send(link, &(greeting){made->greeting, rank}, sizeof(greeting)) &&
           poll(&(struct pollfd){.fd = link, .events = POLLIN}, 1,
                (int)LS_MAX(1e3 * (deadline_s - ls_seconds()), 0)) > 0 &&
           ls_link_receive(link, &welcome, sizeof welcome) && welcome == made->welcome;
}

/* All addresses are tried at once, since most may lead nowhere from here. */
static int call_leader(const offer *made, int rank, bool on_its_node) {
    struct pollfd tries[MAX_ADDRESSES];
    int pending = 0, link = -1;
    for (int i = 0; i < made->count; i++) {
        const struct sockaddr *address = (const struct sockaddr *)&made->addresses[i];
        if (made->loopback[i] != on_its_node)
            continue;
        int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (connect(fd, address, address_bytes(address)) == 0 || errno == EINPROGRESS)
            tries[pending++] = (struct pollfd){.fd = fd, .events = POLLOUT};
        else
            close(fd);
        if (on_its_node && pending > 0)
            break;
    }
    double deadline_s = ls_seconds() + PATIENCE_S;
    while (link < 0 && pending > 0 && ls_seconds() < deadline_s) {
        int ready = poll(tries, pending, 100) > 0 ? 0 : pending;
        while (ready < pending && !tries[ready].revents)
            ready++;
        if (ready == pending)
            continue;
        link = tries[ready].fd;
        tries[ready] = tries[--pending];
        if (!greet(made, link, rank, deadline_s)) {
            close(link);
            link = -1;
        }
    }
    close_all(tries, pending);
    return link;
}

bool ls_link_ranks(ls_group *group, int *sockets, ls_error *error) {
    const ls_rank_info *self = ls_group_self(group);
    for (int rank = 0; rank < self->ranks; rank++)
        sockets[rank] = -1;
    if (self->ranks == 1)
        return true;
    offer made = {0};
    struct pollfd listeners[MAX_ADDRESSES];
    bool ok = self->rank > 0 || listen_for_ranks(self, &made, listeners, error);
    int listening = made.count;
    ls_group_broadcast(group, &made, sizeof made);
    if (self->rank == 0 && ok)
        accept_ranks(&made, listeners, self->ranks, sockets);
    close_all(listeners, listening);
    if (self->rank > 0 && (sockets[0] = call_leader(&made, self->rank, self->node == 0)) < 0)
        ok = ls_fail(error, "no TCP connection to rank 0 comes about; is a firewall in between?");
    return ls_group_agree(group, ok, error);
}
