/* Sets up the watchdog's links: a TCP connection from each rank to rank 0. Rank 0 listens on all
 * its addresses, and broadcasts them through MPI in a `rendezvous`, with two random secrets. A rank
 * that connects sends the `greeting_secret`, and rank 0 answers with the `welcome_secret`. */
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

enum { MAX_ADDRESSES = 64, CONNECT_TIMEOUT_S = 20 };

/* The addresses on which rank 0 listens, and two random secrets: a rank sends `greeting_secret`,
 * and rank 0 answers with `welcome_secret`. This struct is broadcast through MPI, so no outsider
 * can pose as a rank. */
typedef struct {
    uint64_t greeting_secret, welcome_secret;
    int address_count;
    struct sockaddr_storage addresses[MAX_ADDRESSES];
    bool loopback[MAX_ADDRESSES];
} rendezvous;

/* The first message that a rank sends to rank 0. */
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
    /* The link must still be open, and have bytes in its send queue. */
    int bytes = 0;
    return poll(&(struct pollfd){.fd = socket, .events = POLLRDHUP}, 1, 0) == 0 &&
           ioctl(socket, SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

/* Makes a socket blocking, with one-second timeouts and without Nagle's delay. */
static void configure_socket(int link) {
    const struct timeval second = {.tv_sec = 1};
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

/* Whether rank 0 should listen on an interface's address. A job on one node uses only loopback. */
static bool should_listen_on(const struct ifaddrs *interface, bool one_node) {
    const struct sockaddr *address = interface->ifa_addr;
    if (!address || !(interface->ifa_flags & IFF_UP) ||
        (one_node && !(interface->ifa_flags & IFF_LOOPBACK)))
        return false;
    return address->sa_family == AF_INET ||
           (address->sa_family == AF_INET6 &&
            !IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)address)->sin6_addr));
}

/* On rank 0: listens on a free port of every usable address. Fills `listeners` with the sockets,
 * and `rank_0_info` with their addresses and new secrets. */
static bool listen_for_ranks(const ls_rank_info *self, rendezvous *rank_0_info,
                             struct pollfd *listeners, ls_error *error) {
    struct ifaddrs *interfaces = NULL;
    getifaddrs(&interfaces);
    for (const struct ifaddrs *each = interfaces;
         each && rank_0_info->address_count < MAX_ADDRESSES; each = each->ifa_next) {
        if (!should_listen_on(each, self->node_ranks == self->ranks))
            continue;
        struct sockaddr *bound =
            (struct sockaddr *)&rank_0_info->addresses[rank_0_info->address_count];
        socklen_t bytes = address_bytes(each->ifa_addr);
        int fd = socket(each->ifa_addr->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (bind(fd, each->ifa_addr, bytes) == 0 && listen(fd, SOMAXCONN) == 0 &&
            getsockname(fd, bound, &bytes) == 0) {
            rank_0_info->loopback[rank_0_info->address_count] = each->ifa_flags & IFF_LOOPBACK;
            listeners[rank_0_info->address_count++] = (struct pollfd){.fd = fd, .events = POLLIN};
        } else {
            close(fd);
        }
    }
    freeifaddrs(interfaces);
    return (rank_0_info->address_count > 0 ||
            ls_fail(error, "rank 0 has no network interface to listen on; is loopback up?")) &&
           ls_random_bytes(&rank_0_info->greeting_secret, sizeof rank_0_info->greeting_secret,
                           error) &&
           ls_random_bytes(&rank_0_info->welcome_secret, sizeof rank_0_info->welcome_secret, error);
}

/* Accepts one connection. If it is from a rank that was still missing, this stores it in
 * sockets[rank] and returns true. */
static bool accept_rank(const rendezvous *rank_0_info, int listener, int ranks, int *sockets) {
    int link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (link < 0)
        return false;
    configure_socket(link);
    greeting received;
    if (ls_link_receive(link, &received, sizeof received) &&
        received.secret == rank_0_info->greeting_secret && received.rank > 0 &&
        received.rank < ranks && sockets[received.rank] < 0 &&
        ls_link_send(link, &rank_0_info->welcome_secret, sizeof rank_0_info->welcome_secret)) {
        sockets[received.rank] = link;
        return true;
    }
    close(link);
    return false;
}

/* Accepts connections until all ranks are linked or time runs out. A rank that cannot connect
 * reports that itself. */
static void accept_ranks(const rendezvous *rank_0_info, struct pollfd *listeners, int ranks,
                         int *sockets) {
    double deadline_s = ls_seconds() + CONNECT_TIMEOUT_S;
    int missing = ranks - 1;
    while (missing > 0 && ls_seconds() < deadline_s) {
        if (poll(listeners, rank_0_info->address_count, /* ms */ 100) <= 0)
            continue;
        for (int i = 0; i < rank_0_info->address_count; i++)
            if (listeners[i].revents && accept_rank(rank_0_info, listeners[i].fd, ranks, sockets))
                missing--;
    }
}

/* Exchanges the secrets over a new connection, and returns whether rank 0 is at its other end. */
static bool handshake(const rendezvous *rank_0_info, int link, int rank, double deadline_s) {
    configure_socket(link);
    if (!ls_link_send(link, &(greeting){.secret = rank_0_info->greeting_secret, .rank = rank},
                      sizeof(greeting)))
        return false;
    int wait_ms = (int)LS_MAX(1e3 * (deadline_s - ls_seconds()), 0);
    uint64_t welcome = 0;
    return poll(&(struct pollfd){.fd = link, .events = POLLIN}, 1, wait_ms) > 0 &&
           ls_link_receive(link, &welcome, sizeof welcome) &&
           welcome == rank_0_info->welcome_secret;
}

/* Returns a socket that is connected to rank 0, or -1. A rank on rank 0's node uses loopback.
 * Others try all remaining addresses at once, since most may be unreachable from their node. */
static int connect_to_rank_0(const rendezvous *rank_0_info, int rank, bool same_node) {
    struct pollfd attempts[MAX_ADDRESSES];
    int pending = 0, link = -1;
    for (int i = 0; i < rank_0_info->address_count; i++) {
        const struct sockaddr *address = (const struct sockaddr *)&rank_0_info->addresses[i];
        if (rank_0_info->loopback[i] != same_node)
            continue;
        int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (connect(fd, address, address_bytes(address)) == 0 || errno == EINPROGRESS)
            attempts[pending++] = (struct pollfd){.fd = fd, .events = POLLOUT};
        else
            close(fd);
        if (same_node && pending > 0)
            break;
    }
    double deadline_s = ls_seconds() + CONNECT_TIMEOUT_S;
    while (link < 0 && pending > 0 && ls_seconds() < deadline_s) {
        if (poll(attempts, pending, /* ms */ 100) <= 0)
            continue;
        int ready = 0;
        while (ready < pending && !attempts[ready].revents)
            ready++;
        if (ready == pending)
            continue;
        link = attempts[ready].fd;
        attempts[ready] = attempts[--pending];
        if (!handshake(rank_0_info, link, rank, deadline_s)) {
            close(link);
            link = -1;
        }
    }
    close_all(attempts, pending);
    return link;
}

bool ls_link_ranks(ls_group *group, int *sockets, ls_error *error) {
    const ls_rank_info *self = ls_group_self(group);
    for (int rank = 0; rank < self->ranks; rank++)
        sockets[rank] = -1;
    if (self->ranks == 1)
        return true;
    rendezvous rank_0_info = {0};
    struct pollfd listeners[MAX_ADDRESSES];
    bool ok = self->rank > 0 || listen_for_ranks(self, &rank_0_info, listeners, error);
    int listener_count = rank_0_info.address_count; /* stays 0 on the other ranks */
    ls_group_broadcast(group, &rank_0_info, sizeof rank_0_info);
    if (self->rank == 0 && ok)
        accept_ranks(&rank_0_info, listeners, self->ranks, sockets);
    close_all(listeners, listener_count);
    if (self->rank > 0) {
        /* A node is identified by the lowest rank on it. */
        sockets[0] = connect_to_rank_0(&rank_0_info, self->rank, /* same_node */ self->node == 0);
        if (sockets[0] < 0)
            ok = ls_fail(error, "cannot connect to rank 0 over TCP; check that no firewall blocks "
                                "ports between the nodes");
    }
    return ls_group_all_ok(group, ok, error);
}
