/* A line is a row of the tensor as the file stores it, which in a column-major grid is a column. */
#include "engine/checkpoint/grid.h"

#include <limits.h>
#include <stdlib.h>

#include "base/host.h"

enum {
    CHUNK_BYTES = 1 << 18,
    BYTES_WORTH_ONE_READ = 8192, /* reading past this many costs as much as another system call */
    CACHE_LINE_BYTES = 64,
    PREFETCH_ROWS = 16,
};

ls_range ls_index_span(const int *indices, int count) {
    int first = INT_MAX, last = LS_NO_INDEX;
    for (int i = 0; i < count; i++) {
        first = LS_MIN(first, indices[i] == LS_NO_INDEX ? INT_MAX : indices[i]);
        last = LS_MAX(last, indices[i]);
    }
    return last == LS_NO_INDEX ? (ls_range){0} : (ls_range){first, last + 1 - first};
}

/* The same `bytes` bytes of each of some consecutive lines. */
typedef struct {
    size_t first_byte, bytes, line_bytes, lines;
} window;

/* Reads each line's part of the window to `to + line * stride_bytes`, in few system calls. */
static bool read_window(const ls_tensor *tensor, window part, char *to, size_t stride_bytes,
                        ls_error *error) {
    if (part.lines == 1 || (part.bytes == part.line_bytes && part.bytes == stride_bytes))
        return ls_tensor_read_bytes(tensor, part.first_byte, part.lines * part.bytes, to, error);

    /* Short gaps are read too, a chunk of lines at a time, and the wanted bytes are copied out. */
    bool reads_gaps = part.line_bytes - part.bytes <= BYTES_WORTH_ONE_READ;
    size_t chunk_lines = reads_gaps ? LS_MAX(CHUNK_BYTES / part.line_bytes, 1) : 1;
    char *chunk = chunk_lines > 1 ? ls_resize(NULL, CHUNK_BYTES, 1) : NULL;
    if (!reads_gaps)
        ls_tensor_prefetch(tensor, part.first_byte, part.lines * part.line_bytes);
    bool ok = true;
    for (size_t line = 0; ok && line < part.lines; line += chunk_lines) {
        size_t lines = LS_MIN(chunk_lines, part.lines - line);
        ok = ls_tensor_read_bytes(tensor, part.first_byte + line * part.line_bytes,
                                  (lines - 1) * part.line_bytes + part.bytes,
                                  chunk ? chunk : to + line * stride_bytes, error);
        for (size_t i = 0; ok && chunk && i < lines; i++)
            memcpy(to + (line + i) * stride_bytes, chunk + i * part.line_bytes, part.bytes);
    }
    free(chunk);
    return ok;
}

/* Reads each run of consecutive rows as one window, and likewise each run of every other row. */
static bool read_row_major(ls_grid grid, const int *rows, int count, ls_range cells, char *to,
                           size_t stride_bytes, ls_error *error) {
    size_t row_bytes = (size_t)grid.cells * grid.cell_bytes;
    window run = {.bytes = (size_t)cells.count * grid.cell_bytes};
    ls_range span = ls_index_span(rows, count);
    if (span.count > count) /* scattered reads would defeat the system's own read-ahead */
        ls_tensor_prefetch(grid.tensor, grid.first_byte + span.first * row_bytes,
                           span.count * row_bytes);
    for (int start = 0, end = 0; start < count; start = end) {
        end = start + 1;
        if (rows[start] == LS_NO_INDEX)
            continue;
        bool alternates = start + 2 < count && rows[start + 1] == rows[start] + 2 &&
                          rows[start + 2] == rows[start] + 4;
        int step = alternates ? 2 : 1;
        while (end < count && rows[end] == rows[end - 1] + step)
            end++;
        run.line_bytes = step * row_bytes;
        run.first_byte =
            grid.first_byte + rows[start] * row_bytes + (size_t)cells.first * grid.cell_bytes;
        run.lines = end - start;
        if (!read_window(grid.tensor, run, to + start * stride_bytes, stride_bytes, error))
            return false;
    }
    return true;
}

/* Swaps the upper `bits` of each pair of fields in the words of `first` with the lower ones in
 * `second`. `lower` is a mask of the lower fields. */
static void swap_fields(uint32_t *restrict first, uint32_t *restrict second, size_t words, int bits,
                        uint32_t lower) {
    for (size_t i = 0; i < words; i++) {
        uint32_t difference = (first[i] >> bits ^ second[i]) & lower;
        first[i] ^= difference << bits;
        second[i] ^= difference;
    }
}

/* Transposes 8 by 8 nibbles across eight lines: nibble j of line k's word trades places with nibble
 * k of line j's. */
static void transpose_nibbles(uint32_t *lines, size_t stride_words, size_t words) {
    static const uint32_t lower_fields[] = {0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
    for (int step = 0; step < LS_COUNT(lower_fields); step++)
        for (int line = 0, distance = 1 << step; line < LS_WORD_NIBBLES; line++)
            if (!(line & distance))
                swap_fields(lines + line * stride_words, lines + (line + distance) * stride_words,
                            words, 4 * distance, lower_fields[step]);
}

/* Copies `cells` cells that are `stride_bytes` apart to consecutive places. */
static inline void collect_cells(char *restrict to, const char *restrict from, size_t stride_bytes,
                                 int cells, size_t cell_bytes) {
    for (int i = 0; i < cells; i++)
        memcpy(to + i * cell_bytes, from + i * stride_bytes, cell_bytes);
}

/* Reads a grid whose lines are columns, in strips that fill one cache line of every row. */
static bool read_column_major(ls_grid grid, const int *rows, int count, ls_range cells, char *to,
                              size_t stride_bytes, ls_error *error) {
    /* AWQ's order spreads a cell over eight lines, each of whose words serves eight rows. */
    int spread = grid.order == LS_AWQ_ORDER ? LS_WORD_NIBBLES : 1;
    ls_range span = ls_index_span(rows, count);
    int first_word = span.first / spread, strip_cells = CACHE_LINE_BYTES / grid.cell_bytes;
    size_t words = LS_CEIL_DIV(span.first + span.count, spread) - first_word;
    window part = {.bytes = words * grid.cell_bytes,
                   .line_bytes = (size_t)grid.rows / spread * grid.cell_bytes};
    /* An odd number of cache lines, so that the strip's lines fall into different cache sets. */
    size_t line_stride = LS_ROUND_UP(part.bytes, CACHE_LINE_BYTES) | CACHE_LINE_BYTES;
    size_t cell_stride = spread * line_stride;
    char *strip = ls_resize(NULL, strip_cells, cell_stride);
    size_t *row_offsets =
        ls_alloc(count, sizeof *row_offsets); /* of their first cells in a strip */
    for (int i = 0; i < count; i++)
        row_offsets[i] = (size_t)(rows[i] / spread - first_word) * grid.cell_bytes +
                         (spread > 1 ? ls_awq_nibble(rows[i]) * line_stride : 0);

    bool ok = true;
    for (int done = 0; ok && words > 0 && done < cells.count; done += strip_cells) {
        int width = LS_MIN(strip_cells, cells.count - done);
        part.first_byte = grid.first_byte + part.line_bytes * spread * (cells.first + done) +
                          (size_t)first_word * grid.cell_bytes;
        part.lines = (size_t)width * spread;
        ok = read_window(grid.tensor, part, strip, line_stride, error);
        for (int cell = 0; ok && spread > 1 && cell < width; cell++)
            transpose_nibbles((uint32_t *)(strip + cell * cell_stride),
                              line_stride / sizeof(uint32_t), words);
        for (int i = 0; ok && i < count; i++) {
            if (rows[i] == LS_NO_INDEX)
                continue;
            char *row = to + i * stride_bytes + (size_t)done * grid.cell_bytes;
            /* The rows are too far apart for the CPU to prefetch them itself. */
            if (i + PREFETCH_ROWS < count)
                __builtin_prefetch(row + PREFETCH_ROWS * stride_bytes + CACHE_LINE_BYTES - 1,
                                   /*for writing=*/1);
            if (grid.cell_bytes == sizeof(uint32_t))
                collect_cells(row, strip + row_offsets[i], cell_stride, width, sizeof(uint32_t));
            else
                collect_cells(row, strip + row_offsets[i], cell_stride, width, sizeof(uint16_t));
        }
    }
    free(row_offsets);
    free(strip);
    return ok;
}

bool ls_read_grid(ls_grid grid, const int *rows, int count, ls_range cells, void *to,
                  size_t stride_bytes, ls_error *error) {
    return grid.order == LS_ROW_MAJOR
               ? read_row_major(grid, rows, count, cells, to, stride_bytes, error)
               : read_column_major(grid, rows, count, cells, to, stride_bytes, error);
}
