#include "launch/eval/prose.h"

/* A sentence has one phrase from each row: when, who, did, what, where. */
static const char *const phrases[][12] = {
    {"In the morning", "After lunch", "Before the rain", "On market day", "Late in autumn",
     "At dusk", "Once a week", "During the thaw", "Around noon", "When the wind fell",
     "Early in spring", "On a cold evening"},
    {"the baker", "an old shepherd", "the teacher", "a young sailor", "the miller", "our neighbour",
     "the doctor", "a tired traveller", "the blacksmith", "her cousin", "the innkeeper",
     "a quiet child"},
    {"carried", "mended", "painted", "found", "washed", "sold", "dropped", "moved", "borrowed",
     "covered", "bought", "left"},
    {"a wooden chair", "the heavy basket", "some empty jars", "a torn net", "the long ladder",
     "a copper pot", "the grey blanket", "several crates", "a small cart", "the garden bench",
     "a pair of boots", "the spare wheel"},
    {"near the river", "behind the barn", "in the square", "under the oak", "beside the well",
     "at the harbour", "along the lane", "outside the school", "on the hillside", "by the old wall",
     "past the orchard", "below the chapel"},
};

void append_filler_sentence(ls_buffer *text, random_generator *generator) {
    for (int i = 0; i < LS_COUNT(phrases); i++) {
        int choice = random_below(generator, LS_COUNT(phrases[i]));
        ls_append(text, ls_span_of(phrases[i][choice]));
        ls_append(text, ls_span_of(i + 1 < LS_COUNT(phrases) ? " " : ". "));
    }
}
