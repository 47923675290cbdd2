// Enough of CUDA for g++ to build and run the kernels unchanged. Each thread of a block is a
// coroutine, so shuffles, shared memory and barriers really happen, in the launch's real geometry.
// A warp runs as far ahead of the others as its barriers allow, which exposes a missing one.

#undef _FORTIFY_SOURCE  // which forbids a jump between stacks
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <functional>
#include <utility>

#define __global__
#define __device__
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockDim, blockIdx;

namespace host {

const unsigned WARP_SIZE = 32, MAX_THREADS = 1024, STACK_BYTES = 1 << 15;
struct Thread { jmp_buf resume; unsigned sync_count; double shuffled[2]; };
static Thread threads[MAX_THREADS + 1];
static char stacks[MAX_THREADS][STACK_BYTES];
static unsigned current, count, started;
static std::function<void()> body;

__attribute__((noinline)) static void switch_to(unsigned next) {
    if (_setjmp(threads[current].resume)) return;
    current = next, threadIdx = {next % blockDim.x, next / blockDim.x};
    _longjmp(threads[next].resume, 1);
}

static void thread_loop() {
    switch_to(MAX_THREADS);
    for (;;) {
        body();
        switch_to(current + 1 < count ? current + 1 : MAX_THREADS);
    }
}

static void start_thread() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[started], 0, STACK_BYTES};
    makecontext(&context, thread_loop, 0);
    if (_setjmp(threads[MAX_THREADS].resume)) return;
    current = started++;
    setcontext(&context);
}

// Returns whether all the threads of each block met the same number of shuffles and barriers.
template <class... Argument, size_t... n>
bool run(void (*kernel)(Argument...), unsigned blocks, unsigned x, unsigned y, void** arguments,
         std::index_sequence<n...>) {
    blockDim = {x, y}, count = x * y, current = MAX_THREADS;
    body = [=] { kernel(*static_cast<Argument*>(arguments[n])...); };
    while (started < count) start_thread();
    while (blocks--) {
        blockIdx = {blocks, 0};
        for (unsigned t = 0; t < count; ++t) threads[t].sync_count = 0;
        switch_to(0);
        for (unsigned t = 0; t < count; ++t)
            if (threads[t].sync_count != threads[0].sync_count) return started = 0;
    }
    return true;
}

template <class... Argument>
bool run(void (*kernel)(Argument...), unsigned blocks, unsigned x, unsigned y, void** arguments) {
    return run(kernel, blocks, x, y, arguments, std::index_sequence_for<Argument...>());
}

template <class... Argument>
const char* describe(void (*)(Argument...)) { return __PRETTY_FUNCTION__; }

}  // namespace host

static void __syncthreads() {
    host::threads[host::current].sync_count += 1 << 16;
    host::switch_to((host::current + 1) % host::count);
}

static double __shfl_xor_sync(unsigned, double value, int step) {
    using namespace host;
    const unsigned parity = threads[current].sync_count++ % 2;
    threads[current].shuffled[parity] = value;
    switch_to(current - current % WARP_SIZE + (current + 1) % WARP_SIZE);
    return threads[current ^ step].shuffled[parity];
}

static void atomicAdd(unsigned long long* sum, unsigned long long value) { *sum += value; }

#define EXPORT(kernel)                                                                    \
    extern "C" const char* describe_##kernel() { return host::describe(kernel); }         \
    extern "C" bool run_##kernel(unsigned blocks, unsigned x, unsigned y, void** args) {  \
        return host::run(kernel, blocks, x, y, args);                                     \
    }
