/* The messages between the router on rank 0 and a replica's leader. All ranks run one version of
 * the program, so structs travel as they are; their pointers mean nothing at the other end. */
#ifndef LOCKSTEP_ENGINE_REPLICAS_MESSAGES_H
#define LOCKSTEP_ENGINE_REPLICAS_MESSAGES_H

#include "engine/replicas/balancer.h"

/* Names a request on one replica. An index is used again as soon as the router has finished with
 * its request, so the serial number tells the late events of that one from the next one's. */
typedef struct {
    int index; /* below the replica's batch size */
    int64_t serial;
} ls_request_id;

/* From the router to a leader. */
typedef struct {
    enum {
        LS_COMMAND_SUBMIT, /* see submission.h */
        LS_COMMAND_CANCEL,
        LS_COMMAND_FINISH_CHOICE, /* its text has reached a stop string */
        LS_COMMAND_STOP,
    } kind;
    ls_request_id id;
    int choice;
    ls_request request;
    size_t tenant_bytes, grammar_bytes; /* 0 if the request has none */
} ls_command;

/* From a leader to the router. */
typedef struct {
    enum {
        LS_REPORT_EVENT, /* followed by its top logprobs and any constraint_error; it has no text */
        LS_REPORT_STATUS,
    } kind;
    ls_request_id id;
    int64_t commands_done; /* with a status: how many commands the leader has carried out */
    union {
        ls_event event;
        ls_replica_status status;
    };
} ls_report;

#endif
