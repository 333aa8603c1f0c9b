// Runs a grid on one host thread. Each thread of a threadgroup is a fiber that runs until it needs
// the others: at a SIMD operation, at a barrier, or at its end.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

enum { LANES = 32, MOST = 1024, STACK = 256 << 10 };
enum Stop { ENDED, BARRIER, SIMD };

// The thread's position, the threadgroup's position, and the thread's lane.
typedef void (*Entry)(void** arguments, uint32_t* ids);
typedef struct { jmp_buf jump; enum Stop stop; uint32_t ids[7]; void* stack; } Fiber;
typedef struct { unsigned char* data; uint32_t size[3], bytes, kind; float scale; } Texels;

static Fiber fibers[MOST], *current;
static jmp_buf scheduler;
static Entry entry;
static void** arguments;
static const char* fault;
static uint32_t mail[2][4 * LANES], turn;
int standin_swaps_lanes;  // Tests set it, to be a GPU with another matrix layout.

static void stop(enum Stop why) {
  current->stop = why;
  if (!_setjmp(current->jump)) _longjmp(scheduler, 1);
}

static void live(void) {
  for (;;) {
    stop(ENDED);
    entry(arguments, current->ids);
  }
}

static void start(Fiber* fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber->stack = fiber->stack ? fiber->stack : malloc(STACK);
  context.uc_stack.ss_size = STACK;
  makecontext(&context, live, 0);
  current = fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(Fiber* fiber) {
  current = fiber;
  if (!_setjmp(scheduler)) _longjmp(fiber->jump, 1);
}

uint32_t standin_lane(void) { return current->ids[6]; }

uint32_t standin_whim(void) { static uint32_t calls; return calls++ % 2; }

void standin_barrier(void) { stop(BARRIER); }

uint32_t* standin_exchange(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  uint32_t *box = mail[turn & 1], *mine = box + 4 * standin_lane();
  mine[0] = a, mine[1] = b, mine[2] = c, mine[3] = d;
  stop(SIMD);
  return box;
}

// Quads of lanes hold 2 x 4 blocks: down, then across, then the lower half likewise.
static int holder(int row, int column) {
  int lane = row / 4 * 16 + column / 4 * 8 + row % 4 * 2 + column % 4 / 2;
  return standin_swaps_lanes ? row * 4 + column / 2 : lane;
}

void standin_multiply(float* fragments, float* total) {
  int lane = standin_lane(), row = lane / 16 * 4 + lane % 8 / 2;
  int column = lane % 16 / 8 * 4 + lane % 2 * 2;
  if (standin_swaps_lanes) row = lane / 4, column = lane % 4 * 2;
  for (int k = 0; k < 8; ++k)
    for (int i = 0; i < 2; ++i)
      total[i] += fragments[4 * holder(row, k) + k % 2] * fragments[4 * holder(k, column) + 2 + i];
}

unsigned char* standin_texel(Texels* t, uint32_t x, uint32_t y, uint32_t z) {
  static _Alignas(16) unsigned char nowhere[16];
  if (x < t->size[0] && y < t->size[1] && z < t->size[2])
    return t->data + ((size_t)(z * t->size[1] + y) * t->size[0] + x) * 4 * t->bytes;
  fault = "a texture access is out of range";
  return nowhere;
}

static void cooperate(int count) {
  do {
    for (int first = 0; first < count; first += LANES) {
      int last = first + LANES < count ? first + LANES : count;
      do {
        ++turn;
        for (int i = first; i < last; ++i) resume(fibers + i);
        for (int i = first; i < last; ++i)
          if (fibers[i].stop != fibers[first].stop) fault = "the lanes of a SIMD group diverge";
      } while (!fault && fibers[first].stop == SIMD);
      if (!fault && fibers[first].stop != fibers[0].stop) fault = "a thread misses a barrier";
    }
  } while (!fault && fibers[0].stop == BARRIER);
}

const char* standin_dispatch(Entry e, void** a, uint32_t* grid, uint32_t* size, int cooperative) {
  static int started;
  int count = size[0] * size[1] * size[2];
  entry = e, arguments = a, fault = 0;
  while (cooperative && started < count) start(fibers + started++);
  for (int i = 0; i < count; ++i) {
    uint32_t* ids = fibers[i].ids;
    ids[0] = i % size[0], ids[1] = i / size[0] % size[1], ids[2] = i / size[0] / size[1];
    ids[6] = i % LANES;
  }
  // Backwards, since nothing promises an order.
  for (uint64_t group = (uint64_t)grid[0] * grid[1] * grid[2]; group-- && !fault;) {
    uint32_t x = group % grid[0], y = group / grid[0] % grid[1], z = group / grid[0] / grid[1];
    for (int i = 0; i < count; ++i) {
      uint32_t* ids = fibers[i].ids;
      ids[3] = x, ids[4] = y, ids[5] = z;
      if (!cooperative) entry(arguments, ids);
    }
    if (cooperative) cooperate(count);
  }
  if (fault) started = 0;
  return fault;
}
