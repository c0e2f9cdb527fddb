/* Downloads a file into a partial file, hashing the bytes as they arrive. The hash must match the
 * file's etag, which on the Hugging Face hub is a checksum in hexadecimal.
 *
 * Locks cannot tell whether another process's partial file is still being written (see partial.h).
 * So a download resumes by copying that file into one of its own, and deleting the original. If the
 * other process is alive, it notices the deletion and continues in a new file. */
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
#include "engine/hub/partial.h"

enum { READ_BYTES = 1 << 20 };

typedef struct {
    const ls_remote_file *file;
    const char *blob_path; /* where the complete file belongs */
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

bool ls_has_size(const char *path, uint64_t bytes) {
    struct stat status;
    return stat(path, &status) == 0 && (uint64_t)status.st_size == bytes;
}

/* An empty file is not reported, because a total of 0 bytes marks a notice. */
static void report_progress(const partial_file *partial, uint64_t done_bytes) {
    if (partial->progress.report && partial->file->bytes > 0)
        partial->progress.report(partial->progress.context, partial->file->name, done_bytes,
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
    /* The last report waits until the file is in place. */
    if (partial->bytes < partial->file->bytes)
        report_progress(partial, partial->bytes);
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

/* Creates a new partial file, and copies into it as much of the open file `source` as it can. The
 * rest is downloaded, so a failed copy is no error. `source` is closed, and may be -1. */
static bool create_partial(partial_file *partial, int source, ls_error *error) {
    free(partial->path);
    partial->path = ls_new_partial_path(partial->blob_path, error);
    partial->descriptor =
        partial->path ? open(partial->path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666) : -1;
    bool created = partial->descriptor >= 0;
    if (partial->path && !created)
        ls_fail_to_write(partial->path, error);
    start_digest(partial);
    if (source < 0)
        return created;
    char *block = ls_alloc(READ_BYTES, 1);
    for (bool copying = created; copying;) {
        size_t wanted = LS_MIN(partial->file->bytes - partial->bytes, READ_BYTES);
        ssize_t got = pread(source, block, wanted, (off_t)partial->bytes);
        copying = got > 0 && write_chunk(partial, partial->bytes, block, (size_t)got, error);
    }
    free(block);
    close(source);
    return created;
}

/* Creates this process's partial file from the longest existing one, and deletes all the others.
 * The longest is deleted last, so that an interruption loses nothing. */
static bool take_over_partials(partial_file *partial, ls_error *error) {
    char *longest = ls_find_longest_partial(partial->blob_path);
    int source = longest ? open(longest, O_RDONLY | O_CLOEXEC) : -1;
    ls_remove_partials(partial->blob_path, longest);
    bool created = create_partial(partial, source, error);
    if (created && longest)
        unlink(longest);
    free(longest);
    return created;
}

/* Downloads what the partial file lacks, and checks the whole against the etag. If they do not
 * match, the count of bytes is left at 0. */
static bool download_and_verify(partial_file *partial, ls_remote *remote, ls_error *error) {
    /* A wrong checksum may be the fault of the resumed bytes, so a resumed download gets a second
     * try from the start. */
    for (;;) {
        uint64_t offset = partial->bytes;
        if (!ls_remote_download(remote, partial->file, offset, (ls_sink){write_chunk, partial},
                                error))
            return false;
        if (matches_etag(partial))
            return true;
        start_digest(partial);
        if (offset == 0)
            break;
    }
    return ls_fail(error, "%s arrived damaged: it does not match the hub's checksum; try again",
                   partial->file->name);
}

static bool blob_exists(const partial_file *partial) {
    return ls_has_size(partial->blob_path, partial->file->bytes);
}

/* Syncs the file before renaming it, so that not even a power cut leaves half a blob. A blob that
 * another process has completed meanwhile is not replaced, since it may be in use. */
static bool move_into_place(const partial_file *partial, ls_error *error) {
    return blob_exists(partial) ||
           (fsync(partial->descriptor) == 0 && rename(partial->path, partial->blob_path) == 0) ||
           ls_fail_to_write(partial->path, error);
}

/* Completes the blob from the partial file. If another process has deleted that file, its bytes can
 * usually still be read through the descriptor, so they are copied into a new one. */
static bool complete_blob(partial_file *partial, ls_remote *remote, ls_error *error) {
    for (;;) {
        if ((download_and_verify(partial, remote, error) && move_into_place(partial, error)) ||
            blob_exists(partial))
            return true;
        bool was_deleted = access(partial->path, F_OK) != 0;
        if (!was_deleted || !create_partial(partial, partial->descriptor, error))
            return false;
    }
}

bool ls_blob_download(ls_remote *remote, const ls_remote_file *file, const char *path,
                      ls_progress progress, ls_error *error) {
    partial_file partial = {
        .file = file, .blob_path = path, .descriptor = -1, .progress = progress};
    if (blob_exists(&partial)) {
        ls_remove_partials(path, NULL);
        return true;
    }
    partial.digest = EVP_MD_CTX_new();
    bool ok = take_over_partials(&partial, error) && complete_blob(&partial, remote, error);
    if (partial.descriptor >= 0)
        close(partial.descriptor);
    if (ok) {
        ls_remove_partials(path, NULL);
        report_progress(&partial, file->bytes);
    } else if (partial.path && partial.bytes == 0) {
        unlink(partial.path); /* it has nothing to resume from */
    }
    EVP_MD_CTX_free(partial.digest);
    free(partial.path);
    return ok;
}
