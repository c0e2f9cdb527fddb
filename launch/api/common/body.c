#include "launch/api/common/body.h"

#include "text/json_memory.h"

json_t *parse_body(ls_span text, ls_error *error) {
    size_t needed = ls_estimate_json_memory(text);
    size_t allowed = PARSED_BODY_MULTIPLE * text.bytes + PARSED_BODY_EXTRA_BYTES;
    if (needed > allowed) {
        ls_error_set(error,
                     "the JSON has too many values for its size: parsing would take %s of memory, "
                     "and the limit is %s; send less in one request",
                     ls_size(needed).text, ls_size(allowed).text);
        return NULL;
    }
    json_error_t problem;
    json_t *body =
        json_loadb(text.text, text.bytes, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
    if (json_is_object(body))
        return body;
    if (!body && json_error_code(&problem) == json_error_numeric_overflow)
        ls_error_set(error, "%s; whole numbers must be below 2^63", problem.text);
    else
        ls_error_set(error, "not a JSON object: %s", body ? "it is a list" : problem.text);
    json_decref(body);
    return NULL;
}
