/* Fibers: the user-level context switch between emulated GPU threads. Switching is most of the
 * emulator's work, so it is inlined: a function return after a switch would always be
 * mispredicted. */
#ifndef LOCKSTEP_TESTS_EMULATOR_FIBER_H
#define LOCKSTEP_TESTS_EMULATOR_FIBER_H

#include <stddef.h>

#define ALWAYS_INLINE __attribute__((always_inline)) inline

#if defined(__x86_64__) && !defined(__AVX512F__)

/* On x86-64 the switch is written here, because Boost's also saves the floating-point modes,
 * which takes longer than the rest of the switch. */
struct resume_point {
    void *code, *stack, *frame;
};

/* Returns the point at which a new fiber starts: START, on the given stack. The stack pointer is
 * one word below the top, as after a call. */
template <void (*START)()>
resume_point make_fiber(char *stack, size_t bytes) {
    return {(void *)START, stack + bytes - sizeof(void *), nullptr};
}

/* Saves the running fiber's next instruction and its stack and frame pointers in `from`, and
 * resumes `to`. All other registers are declared clobbered, so the compiler saves those in use. */
ALWAYS_INLINE void switch_fiber(resume_point *from, const resume_point *to) {
    asm volatile("lea 1f(%%rip), %%rcx\n"
                 "mov %%rcx, (%0)\n"
                 "mov %%rsp, 8(%0)\n"
                 "mov %%rbp, 16(%0)\n"
                 "mov 16(%1), %%rbp\n"
                 "mov 8(%1), %%rsp\n"
                 "jmp *(%1)\n"
                 "1:"
                 : "+a"(from), "+d"(to)
                 :
                 : "rbx", "rcx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
                   "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

#else

#include <boost/context/detail/fcontext.hpp>

using resume_point = boost::context::detail::fcontext_t;

template <void (*START)()>
resume_point make_fiber(char *stack, size_t bytes) {
    /* Boost gives a suspended fiber's context to the fiber that runs next, which must save it. */
    return boost::context::detail::make_fcontext(stack + bytes, bytes, [](auto from) {
        *(resume_point *)from.data = from.fctx;
        START();
    });
}

ALWAYS_INLINE void switch_fiber(resume_point *from, const resume_point *to) {
    /* When this fiber resumes, it saves the context of the one that has just left. */
    auto previous = boost::context::detail::jump_fcontext(*to, from);
    *(resume_point *)previous.data = previous.fctx;
}

#endif

#endif
