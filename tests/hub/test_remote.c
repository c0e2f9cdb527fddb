/* What the tests with a mock hub cannot reach in a short time. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/host.h"
#include "engine/hub/remote.h"
#include "tests/support/suite.h"

static void gives_up_on_a_silent_server(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t address_bytes = sizeof address;
    int server = socket(AF_INET, SOCK_STREAM, 0);
    CU_ASSERT_FATAL(bind(server, (struct sockaddr *)&address, address_bytes) == 0 &&
                    listen(server, 1) == 0 &&
                    getsockname(server, (struct sockaddr *)&address, &address_bytes) == 0);
    setenv("no_proxy", "127.0.0.1", true);
    ls_hub_settings settings = {
        .endpoint = ls_format("http://127.0.0.1:%d", ntohs(address.sin_port)), .stall_seconds = 1};
    ls_error error;
    char commit[LS_SHA1_DIGITS + 1];
    ls_remote *remote = ls_remote_create(&settings, "owner/model", (ls_progress){0}, &error);
    CU_ASSERT(!ls_remote_resolve(remote, "main", "config.json", false, commit, &error));
    CU_ASSERT(ls_remote_is_down(remote));
    CHECK(strstr(error.message, "Timeout"), "%s", error.message);
    ls_remote_destroy(remote);
    ls_hub_settings_free(&settings);
    close(server);
}

int main(void) {
    return RUN_SUITE(TEST(gives_up_on_a_silent_server));
}
