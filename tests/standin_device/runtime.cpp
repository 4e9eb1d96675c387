// Runs a kernel's threads on the calling thread: one launch, one block and one thread at a time.
//
// Threads run on fibers. A fiber takes thread after thread until one has to wait, and then the next fiber takes
// over. So a kernel without barriers needs a single fiber, and costs little more than a loop.

#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "standin/kernel.h"
#include "standin/runtime.h"

dim3 gridDim, blockDim;
uint3 blockIdx, threadIdx;

namespace standin {

alignas(1024) char dynamic_shared_memory[MAX_SHARED_BYTES];

namespace {

constexpr size_t STACK_BYTES = 640 << 10;  // a GPU's thread may have 512 KiB
constexpr size_t GUARD_BYTES = 64 << 10;
constexpr int FAULT_SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

enum class State { IDLE, WAITS_FOR_WARP, WAITS_FOR_BLOCK };

struct Fiber {
    jmp_buf resume_point;  // swapcontext would make a system call at every switch
    bool has_stack;
    State state;
    uint3 thread;
};

Fiber fibers[MAX_THREADS_PER_BLOCK];
Fiber* running;
jmp_buf scheduler;
char offered_in_warp[MAX_THREADS_PER_BLOCK][16];

// The launch under way.
const Kernel* kernel;
void** arguments;
uint3 next_thread;
pthread_t host_thread;
jmp_buf launch_exit;

// Steps through `size` with x fastest. After the last index, `index.z` equals `size.z`.
void advance(uint3& index, const dim3& size) {
    if (++index.x < size.x) return;
    index.x = 0;
    if (++index.y < size.y) return;
    index.y = 0;
    ++index.z;
}

bool has_threads_to_start() { return next_thread.z < blockDim.z; }

void suspend(State state) {
    running->state = state;
    running->thread = threadIdx;
    if (!_setjmp(running->resume_point)) _longjmp(scheduler, 1);
}

void run_fiber() {
    while (true) {
        while (has_threads_to_start()) {
            threadIdx = next_thread;
            advance(next_thread, blockDim);
            kernel->run_thread(arguments);
        }
        suspend(State::IDLE);
    }
}

[[noreturn]] void start(Fiber& fiber) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char* stack = static_cast<char*>(mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
    if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE)) fail(LAUNCH_FAILURE);
    fiber.has_stack = true;

    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    // Stacks that all began at one offset in a page would compete for the same lines of the cache.
    context.uc_stack.ss_size = STACK_BYTES - (&fiber - fibers) % 64 * 832;
    makecontext(&context, run_fiber, 0);
    setcontext(&context);
    fail(LAUNCH_FAILURE);
}

// Returns once the fiber has suspended itself.
void resume(Fiber& fiber) {
    running = &fiber;
    threadIdx = fiber.thread;
    if (_setjmp(scheduler)) return;
    if (fiber.has_stack) _longjmp(fiber.resume_point, 1);
    start(fiber);
}

bool resume_all(State state, int fiber_count) {
    bool found = false;
    for (int index = 0; index < fiber_count; index++) {
        if (fibers[index].state == state) {
            resume(fibers[index]);
            found = true;
        }
    }
    return found;
}

void run_block() {
    int fiber_count = 0;
    next_thread = {0, 0, 0};
    while (has_threads_to_start()) resume(fibers[fiber_count++]);
    // The block's barrier opens only when no thread is left at a warp's.
    while (resume_all(State::WAITS_FOR_WARP, fiber_count) || resume_all(State::WAITS_FOR_BLOCK, fiber_count)) {
    }
}

// While one of these lives, a kernel that crashes ends its launch and not the process.
class FaultGuard {
public:
    FaultGuard() {
        static char signal_stack[64 << 10];  // the fault may be a fiber's full stack
        const stack_t stack = {signal_stack, 0, sizeof signal_stack};
        sigaltstack(&stack, &previous_stack);

        struct sigaction action = {};
        action.sa_handler = handle;
        action.sa_flags = SA_ONSTACK | SA_NODEFER;
        host_thread = pthread_self();
        for (int signal : FAULT_SIGNALS) sigaction(signal, &action, &previous_actions[signal]);
    }

    ~FaultGuard() {
        for (int signal : FAULT_SIGNALS) sigaction(signal, &previous_actions[signal], nullptr);
        sigaltstack(&previous_stack, nullptr);
    }

private:
    static void handle(int signal) {
        if (pthread_equal(pthread_self(), host_thread)) {
            fail(signal == SIGSEGV || signal == SIGBUS ? ILLEGAL_ADDRESS : LAUNCH_FAILURE);
        }
        // The crash is another thread's, so it goes where it would have gone.
        sigaction(signal, &previous_actions[signal], nullptr);
        raise(signal);
    }

    static inline struct sigaction previous_actions[NSIG];
    stack_t previous_stack;
};

}  // namespace

void wait_for_block() { suspend(State::WAITS_FOR_BLOCK); }

void wait_for_warp() { suspend(State::WAITS_FOR_WARP); }

void exchange_in_warp(void* value, unsigned size, int source_lane) {
    memcpy(offered_in_warp[thread_rank()], value, size);
    wait_for_warp();
    memcpy(value, offered_in_warp[thread_rank() - lane() + source_lane], size);
    wait_for_warp();  // or a thread could offer its next value before this one has been read
}

// This abandons the fibers. The fault is sticky, so no later launch needs them.
void fail(Status status) { _longjmp(launch_exit, status); }

extern "C" {

void (*standin_python_handler)(const char* name, const intptr_t* arguments, int count);

int standin_run(const Kernel* launched, const dim3* grid, const dim3* block, void** launch_arguments) {
    kernel = launched;
    arguments = launch_arguments;
    gridDim = *grid;
    blockDim = *block;

    FaultGuard guard;
    if (const int status = _setjmp(launch_exit)) return status;
    for (blockIdx = {0, 0, 0}; blockIdx.z < gridDim.z; advance(blockIdx, gridDim)) run_block();
    return SUCCESS;
}
}

void call_python(const char* name, const intptr_t* arguments, int count) {
    standin_python_handler(name, arguments, count);
}

}  // namespace standin
