/* Snapshots of recurrent states in the prefix cache. A node's snapshot is the state after its last
 * token, and has a cache entry for each of the state's pages. Those are evicted and offloaded like
 * any others, and the snapshot is of use only while it has them all.
 *
 * A snapshot takes as much memory as the keys and values of thousands of tokens. So one that saves
 * only a few tokens is expendable: it is evicted before anything else, and is never offloaded. */
#ifndef LOCKSTEP_ENGINE_CACHE_SNAPSHOTS_H
#define LOCKSTEP_ENGINE_CACHE_SNAPSHOTS_H

#include "engine/cache/recurrent_state.h"

/* Returns whether the node has a whole snapshot. With `include_host`, offloaded pages count. */
bool ls_has_snapshot(const ls_pool *pool, const ls_prefix_node *node, bool include_host);
/* Returns whether the node has a whole snapshot, on the device or the host, that is not expendable.
 */
bool ls_has_valuable_snapshot(const ls_pool *pool, const ls_prefix_node *node);
/* Returns whether it takes fewer than `tokens` tokens to reach the node's end from a snapshot, or
 * from the start of the sequence. With `only_valuable`, expendable snapshots do not count. */
bool ls_is_near_snapshot(const ls_pool *pool, const ls_prefix_node *node, int tokens,
                         bool only_valuable);

/* Makes the pages `ids`, which are in use, the node's snapshot in place of any other. If
 * `expects_reuse`, it is not expendable, however few tokens it saves. */
void ls_set_snapshot(ls_pool *pool, ls_prefix_node *node, const int32_t *ids, bool expects_reuse);
/* Makes the snapshot's pages on the device the most recently used. */
void ls_touch_snapshot(ls_pool *pool, const ls_prefix_node *node);

#endif
