/* Downloads a file into a partial file, hashing the bytes as they arrive. The hash must match the
 * file's etag, which on the Hugging Face hub is a checksum in hexadecimal. */
#include "engine/hub/blob.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"

enum { READ_BYTES = 1 << 20 };

typedef struct {
    const ls_remote_file *file;
    char *path;
    int descriptor;
    uint64_t bytes; /* in the file so far, and in the digest */
    EVP_MD_CTX *digest;
    ls_progress progress;
} partial_file;

bool ls_fail_to_write(const char *path, ls_error *error) {
    return ls_fail(error, "cannot write %s: %s; HF_HUB_CACHE can name another place for the cache",
                   path, strerror(errno));
}

static void report_progress(const partial_file *partial) {
    if (partial->progress.report)
        partial->progress.report(partial->progress.context, partial->file->name, partial->bytes,
                                 partial->file->bytes);
}

/* Starts the checksum afresh, at offset 0. A short etag is git's blob id: the SHA-1 of a header and
 * the bytes. A long one is the SHA-256 of the bytes. */
static void start_digest(partial_file *partial) {
    bool is_git_blob = strlen(partial->file->etag) == LS_SHA1_DIGITS;
    char header[32];
    int header_bytes = snprintf(header, sizeof header, "blob %" PRIu64, partial->file->bytes) + 1;
    EVP_DigestInit_ex(partial->digest, is_git_blob ? EVP_sha1() : EVP_sha256(), NULL);
    EVP_DigestUpdate(partial->digest, header, is_git_blob ? (size_t)header_bytes : 0);
    partial->bytes = 0;
}

/* Adds the next bytes of the file to the checksum and the count, and reports progress. */
static void hash_and_report(partial_file *partial, const char *data, size_t bytes) {
    EVP_DigestUpdate(partial->digest, data, bytes);
    partial->bytes += bytes;
    if (partial->bytes <
        partial->file->bytes) /* the last report waits until the file is in place */
        report_progress(partial);
}

static bool matches_etag(const partial_file *partial) {
    unsigned char sum[EVP_MAX_MD_SIZE];
    unsigned bytes = 0;
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    EVP_DigestFinal_ex(partial->digest, sum, &bytes);
    for (size_t i = 0; i < bytes; i++)
        snprintf(digits + 2 * i, 3, "%02x", sum[i]);
    return strcmp(digits, partial->file->etag) == 0;
}

/* Hashes what an earlier download left in the file, as far as it can be read. */
static void hash_existing_bytes(partial_file *partial) {
    struct stat status = {0};
    fstat(partial->descriptor, &status);
    uint64_t end = LS_MIN((uint64_t)status.st_size, partial->file->bytes);
    char *block = ls_alloc(READ_BYTES, 1);
    start_digest(partial);
    for (ssize_t got;
         (got = read(partial->descriptor, block, LS_MIN(end - partial->bytes, READ_BYTES))) > 0;)
        hash_and_report(partial, block, (size_t)got);
    free(block);
}

/* The download's callback: appends bytes to the partial file in `context`. An offset of 0 means
 * that the server is sending from the start, so the file and the checksum start again. */
static bool write_chunk(void *context, uint64_t offset, const char *data, size_t bytes,
                        ls_error *error) {
    partial_file *partial = context;
    if (offset == 0)
        start_digest(partial);
    for (const char *end = data + bytes; data < end;) {
        ssize_t written =
            pwrite(partial->descriptor, data, (size_t)(end - data), (off_t)partial->bytes);
        if (written < 0)
            return ls_fail_to_write(partial->path, error);
        hash_and_report(partial, data, (size_t)written);
        data += written;
    }
    return true;
}

/* Downloads what the partial file lacks, and checks the whole against the etag. A file that does
 * not match is deleted. */
static bool download_and_verify(partial_file *partial, ls_remote *remote, ls_error *error) {
    hash_existing_bytes(partial);
    /* A wrong checksum may be the fault of the resumed bytes, so a resumed download gets a second
     * try from the start. */
    for (;;) {
        uint64_t offset = partial->bytes;
        if (!ls_remote_download(remote, partial->file, offset, (ls_sink){write_chunk, partial},
                                error))
            return false;
        if (matches_etag(partial))
            return true;
        if (offset == 0)
            break;
        start_digest(partial);
    }
    unlink(partial->path);
    return ls_fail(error, "%s arrived damaged: it does not match the hub's checksum; try again",
                   partial->file->name);
}

/* Syncs the file before renaming it, so that not even a power cut leaves half a file at `path`. */
static bool move_into_place(const partial_file *partial, const char *path, ls_error *error) {
    if (ftruncate(partial->descriptor, (off_t)partial->bytes) != 0 ||
        fsync(partial->descriptor) != 0 || rename(partial->path, path) != 0)
        return ls_fail_to_write(partial->path, error);
    report_progress(partial);
    return true;
}

bool ls_blob_download(ls_remote *remote, const ls_remote_file *file, const char *path,
                      ls_progress progress, ls_error *error) {
    partial_file partial = {.file = file,
                            .path = ls_format("%s.incomplete", path),
                            .digest = EVP_MD_CTX_new(),
                            .progress = progress};
    partial.descriptor = open(partial.path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    bool ok = partial.descriptor >= 0 ? download_and_verify(&partial, remote, error) &&
                                            move_into_place(&partial, path, error)
                                      : ls_fail_to_write(partial.path, error);
    if (partial.descriptor >= 0)
        close(partial.descriptor);
    EVP_MD_CTX_free(partial.digest);
    free(partial.path);
    return ok;
}
