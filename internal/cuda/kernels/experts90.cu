// The products of gated experts that read tokens, on compute capability 9.0. TMA cannot gather,
// so a warp group fetches each token's row by cp.async. SwiGLU and its gradient are epilogues.
// targets: float16:90a bfloat16:90a
#include "ampere.cuh"
#include "experts.cuh"
#include "sm90.cuh"

MIRRORED struct GatheringArgs {
  TensorMap loaded, result, // loaded is the right factor
      gate, up,             // the halves of Saved, or of its gradient, as they are written
      savedGate, savedUp;   // and as the backward pass reads them
  SegmentArgs product;      // its a has a row for each token
  const int *token;
  const float *weights; // for each slot
  float *dots;          // for each slot and tile of columns, its part of the weight's gradient
};

typedef Pack<Stored, 2> Pair;

constexpr int vector = 8, rowsAtOnce = 128 / (box / vector);

// Gatherer is a producer's share of a stage: one vector of every rowsAtOnce-th row of the left factor's
// boxes. Each warp also loads one of the right factor's four boxes, by TMA.
struct Gatherer {
  const GatheringArgs &g;
  int warp = warpIndex() % 4, row = threadIdx.x % 128 / (box / vector), column = threadIdx.x % (box / vector) * vector;

  // readTokens takes those of this thread's rows, among count slots from first on. The last stands for any beyond.
  template <int N> INLINE void readTokens(unsigned (&token)[N], int first, int count) const {
#pragma unroll
    for (int i = 0; i < N; i++) token[i] = g.token[first + min(i * rowsAtOnce + row, count - 1)];
  }

  INLINE const char *rowOf(unsigned token, const Stored *start) const { return (const char *)start + size_t(token) * unsigned(g.product.k * 2); }

  // copy fills the i-th of this thread's rows, with zeros unless the source is present.
  INLINE void copy(unsigned boxes, int i, const char *source, bool present) const {
    const unsigned to = boxes + (i * rowsAtOnce + row) * 128 + (column / vector ^ row % 8) * 16;
    copyAsync<256>(to, source, present);
  }

  // begin waits for an empty stage, and has one lane of each warp call load. The four load so many bytes in all.
  template <class F> INLINE void begin(const Cursor<> &cursor, int bytes, F load) const {
    cursor.awaitEmpty();
    if (leadsWarp()) {
      if (warp == 0) cursor.full().arriveExpecting(bytes);
      load();
    }
  }

  // end arrives once this thread's copies have. As in CUTLASS, that alone orders them before wgmma.
  INLINE void end(Cursor<> &cursor) const {
    __syncwarp();
    arriveAfterCopies(&cursor.full());
    cursor.next();
  }

  // feedRows fills the stages of a product whose rows are tokens.
  template <class F> INLINE void feedRows(Tile t, Cursor<> &cursor, int bytes, F load) const {
    unsigned token[height / rowsAtOnce];
    readTokens(token, t.row, t.rows);
    for (; t.more(); t.at += box, t.left -= box) {
      begin(cursor, bytes, [&] { load(t); });
      const int rows = column < t.left ? t.rows - row : 0;
      const Stored *start = g.product.a + (rows > 0 ? t.at + column : 0);
#pragma unroll
      for (int i = 0; i < height / rowsAtOnce; i++) copy(cursor.address(), i, rowOf(token[i], start), i * rowsAtOnce < rows);
      end(cursor);
    }
  }
};

struct Gathering {
  static constexpr bool gathers = true;
  static constexpr int blocks = 1, stepsPerChore = 2;
  const GatheringArgs &g, &maps;

  INLINE void finish(const Sums &d, const Tile &t, Outbox &outbox) const { outbox.hold(d, t, outbox.top); }
};

// GateAndUp takes the same columns of Gate and of Up in one tile, so that each thread holds both inputs of its units.
struct GateAndUp : Gathering {
  static constexpr Form form = byColumnMajor;
  static constexpr int columns = width / 2, boxes = columns / box;

  INLINE void feed(const Tile &tile, Cursor<> &cursor) const {
    const Gatherer gatherer{g};
    const int half = gatherer.warp / 2;
    gatherer.feedRows(tile, cursor, 2 * bytesOfBoxes(tile.columns), [&](Tile t) {
      t.weight = 2 * t.weight + half;
      loadRight<form>(cursor.address() + leftBytes + half * bytesOfBoxes(columns), gatherer.warp % 2, maps.loaded, t, cursor.full());
    });
  }

  INLINE void doChore(Outbox &outbox) const {
    const auto gate = [&](int i) { return outbox.heldAt<slicePairs, boxes>(i, outbox.sent); };
    const auto up = [&](int i) { return gate(boxes * slicePairs + i); };
    const auto units = [&](int i) {
      const Pair gates{gate(i)}, ups{up(i)};
      return Pair::of({Gated(gates.get(0), ups.get(0)).value, Gated(gates.get(1), ups.get(1)).value}).pairs[0];
    };
    const int3 at = outbox.sliceAt(form);
    const int phase = outbox.phase++;
    if (phase == 0) return outbox.send(gate, maps.gate, at);
    if (phase == 1) return outbox.send(up, maps.up, at);
    outbox.send(units, maps.result, at);
    outbox.nextBox();
  }
};

// HiddenGrad multiplies dy by Down. For each box, a warp loads its slices of what the forward pass saved,
// overwrites them by their gradient and sends them. The weighted units wait in the first box's registers, and follow.
struct HiddenGrad : Gathering {
  static constexpr Form form = byRowMajor;
  static constexpr int columns = width, parts = box / 16, stepsPerChore = 1;
  // The chores of a box. The loads have a step to arrive in.
  enum Phase { loading, pausing, differentiating, sendingUnits = differentiating + parts };
  float weight[2], dot[2]; // of the thread's two rows
  int parity = -1;         // of the warp's barrier, once that is set up

  INLINE void feed(const Tile &tile, Cursor<> &cursor) const {
    const Gatherer gatherer{g};
    gatherer.feedRows(tile, cursor, bytesOfBoxes(tile.columns),
                      [&](const Tile &t) { loadRight<form>(cursor.address() + leftBytes, gatherer.warp, maps.loaded, t, cursor.full()); });
  }

  INLINE static Barrier &arrival(const Outbox &outbox) {
    __shared__ Barrier ofWarps[consumers / 32];
    return ofWarps[outbox.top / sliceRows];
  }

  INLINE static int rowOf(const Outbox &outbox, int i) { return outbox.top + threadIdx.x % 32 / 4 + 8 * i; }

  INLINE void finish(const Sums &d, const Tile &t, Outbox &outbox) {
    if (parity < 0) {
      if (leadsWarp()) arrival(outbox).init(1), fenceForCopies();
      parity = 0;
    }
    outbox.hold(d, t, outbox.top);
#pragma unroll
    for (int i = 0; i < 2; i++) weight[i] = g.weights[t.row + min(rowOf(outbox, i), t.rows - 1)], dot[i] = 0;
  }

  INLINE void load(const Outbox &outbox, int3 at) const {
    awaitStores<0>();
    __syncwarp();
    if (!leadsWarp()) return;
    arrival(outbox).arriveExpecting(2 * sliceBytes);
    loadBox(outbox.memory, maps.savedGate, at, arrival(outbox), evictFirst);
    loadBox(outbox.memory + sliceBytes, maps.savedUp, at, arrival(outbox), evictFirst);
  }

  // differentiate takes 16 columns.
  INLINE void differentiate(Outbox &outbox, int part) {
    const unsigned place = outbox.memory + placeInSlice(part);
    unsigned gate[4], up[4], units[4];
    loadSquares<false>(gate, place), loadSquares<false>(up, place + sliceBytes);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Pair gates{gate[i]}, ups{up[i]}, upstream{outbox.heldAt<4, width / 16>(i, outbox.sent * parts + part)};
      const float w = weight[i % 2];
      float dGate[2], dUp[2], weighted[2];
#pragma unroll
      for (int e = 0; e < 2; e++) {
        const Gated unit(gates.get(e), ups.get(e));
        dot[i % 2] += upstream.get(e) * unit.value;
        dGate[e] = upstream.get(e) * w * unit.byGate, dUp[e] = upstream.get(e) * w * unit.byUp, weighted[e] = w * unit.value;
      }
      gate[i] = Pair::of(dGate).pairs[0], up[i] = Pair::of(dUp).pairs[0], units[i] = Pair::of(weighted).pairs[0];
    }
    storeSquares(place, gate), storeSquares(place + sliceBytes, up);
#pragma unroll
    for (int i = 0; i < slicePairs; i++) outbox.held[i] = i / 4 == part ? units[i % 4] : outbox.held[i];
  }

  INLINE void storeDots(const Outbox &outbox) const {
    const Tile &t = outbox.t;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float total = warpReduce(dot[i], 4, Add());
      const int row = rowOf(outbox, i);
      if (threadIdx.x % 4 == 0 && row < t.rows) g.dots[i64(t.row + row) * ceilDiv(g.product.n, columns) + t.column / columns] = total;
    }
  }

  INLINE void doChore(Outbox &outbox) {
    const int3 at = outbox.sliceAt(form);
    const int phase = outbox.phase++;
    if (phase == loading) return load(outbox, at);
    if (phase == pausing) return;
    if (phase == sendingUnits) {
      outbox.turn = 1;
      outbox.send([&](int i) { return outbox.held[i]; }, maps.result, at);
      if (outbox.t.columns <= box) storeDots(outbox);
      return outbox.nextBox();
    }
    if (phase == differentiating) arrival(outbox).wait(parity), parity ^= 1;
    differentiate(outbox, phase - differentiating);
    if (phase + 1 < sendingUnits) return;
    fenceForCopies();
    __syncwarp();
    if (leadsWarp()) storeBox(maps.gate, at, outbox.memory), storeBox(maps.up, at, outbox.memory + sliceBytes);
  }
};

// MatrixGrad sums over tokens. Their rows are always its left factor, since gathering the wider
// one cannot keep up with the tensor cores. So the gradient of GateUp is computed transposed.
template <bool Transposed> struct MatrixGrad : Gathering {
  static constexpr Form form = weightGrad;
  static constexpr int columns = width, rowsEach = box / rowsAtOnce;

  // An expert has one segment.
  INLINE void feed(Tile t, Cursor<> &cursor) const {
    if (!t.more()) return;
    const Gatherer gatherer{g};
    const int side = t.rows - gatherer.column;
    const Stored *start = g.product.a + t.row + gatherer.column;
    unsigned token[rowsEach];
    gatherer.readTokens(token, t.at, t.left);
    for (; t.more(); t.at += box, t.left -= box) {
      gatherer.begin(cursor, bytesOfBoxes(t.columns), [&] { loadRight<form>(cursor.address() + leftBytes, gatherer.warp, maps.loaded, t, cursor.full()); });
      const char *source[rowsEach];
#pragma unroll
      for (int i = 0; i < rowsEach; i++) source[i] = gatherer.rowOf(token[i], start);
      gatherer.readTokens(token, t.at + box, t.left - box); // now, or they would queue behind the copies
#pragma unroll
      for (int i = 0; i < rowsEach; i++)
#pragma unroll
        for (int j = 0; j < groups; j++)
          if (j * box < side) gatherer.copy(cursor.address() + j * boxBytes, i, source[i] + j * box * 2, i * rowsAtOnce + gatherer.row < t.left);
      gatherer.end(cursor);
    }
  }

  // sendTransposed sends a whole box, through the slices of the warp group.
  INLINE void sendTransposed(Outbox &outbox) const {
    const int group = outbox.top / box, warp = outbox.top % box / sliceRows, lane = threadIdx.x % 32;
    outbox.turn ^= 1;
    const unsigned staging = outbox.memory - warp * 2 * sliceBytes + outbox.turn * boxBytes;
    awaitStores<1>();
    syncWarpGroup(group);
#pragma unroll
    for (int part = 0; part < box / 16; part++) {
      const int row = part * 16 + lane / 16 * 8 + lane % 8, v = warp * 2 + lane / 8 % 2;
      const auto r = [&](int i) { return outbox.pairOfSlice(4 * part + i); };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                   ::"r"(staging + row * 128 + (v ^ row % 8) * 16), "r"(r(0)), "r"(r(1)), "r"(r(2)), "r"(r(3)) : "memory");
    }
    fenceForCopies();
    syncWarpGroup(group);
    const Tile &t = outbox.t;
    if (warp == 0 && leadsWarp()) storeBox(maps.result, {t.row + group * box, t.column, t.weight}, staging);
    outbox.nextBox();
  }

  INLINE void finish(const Sums &d, const Tile &t, Outbox &outbox) const { outbox.hold(d, t, Transposed ? outbox.top / box * box : outbox.top); }

  INLINE void doChore(Outbox &outbox) const {
    if (Transposed) sendTransposed(outbox);
    else outbox.sendBox(maps.result, form);
  }
};

HOPPER_KERNEL(gateAndUp, GatheringArgs, GateAndUp)
HOPPER_KERNEL(hiddenGrad, GatheringArgs, HiddenGrad)
HOPPER_KERNEL(downGrad, GatheringArgs, MatrixGrad<false>)
HOPPER_KERNEL(gateUpGrad, GatheringArgs, MatrixGrad<true>)
