/* Reads the lines of `generate --input`, and builds their answers. A line is either a plain
 * request, or a "Batch line" of OpenAI's Batch API: {"custom_id", "method", "url", "body"}. A Batch
 * line is handled as the server would handle its body, and is answered in that API's format. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_LINE_REQUEST_H
#define LOCKSTEP_LAUNCH_GENERATE_LINE_REQUEST_H

#include "launch/api/call.h"
#include "launch/cli/input.h"

/* What is needed to read the lines of one file. */
typedef struct {
    const input *file;
    api_service service;
    bool has_batch_lines; /* so a line that is of neither kind gets a Batch line's error */
    size_t *earlier_use;  /* [request]: the number of an earlier line with its custom_id, or 0 */
} line_reader;

typedef struct {
    input_line line;
    bool is_batch_line;
    json_t *id_object; /* an object with only the line's `id` or `custom_id`, for the answer */
    api_call call;     /* a plain request has no endpoint, and neither has a malformed Batch line */
} line_request;

/* The file, the engine and the reader must outlive the result. `model` is the name for responses.
 * Without an engine, the requests are only tokenized. */
line_reader make_line_reader(const input *file, const ls_engine *engine, request_reader *reader,
                             const char *model);
void free_line_reader(line_reader *reader);

/* Parses and tokenizes the file's request number `index`. After a failure, its call has the error.
 * The caller frees the request in either case. */
bool read_line_request(const line_reader *reader, size_t index, line_request *request);
void free_line_request(line_request *request);

/* Returns how many prompts the engine has to run for a request that has been read. That is 0 for a
 * Batch line whose endpoint does not generate. */
int count_prompts(const line_request *request);
/* Sets up the request's output, before its first event. The request must not be moved afterwards.
 */
void start_line_output(line_request *request);
/* Returns a new answer to a request that has finished or failed. */
json_t *line_answer(line_request *request);

/* Tells whether an answer, of either kind, is an error. */
bool is_error_answer(const json_t *answer);
/* Returns an upper bound on the sequences that a line runs at once; see max_sequences_of. */
int max_sequences_of_line(input_line line, const json_t *defaults);

#endif
