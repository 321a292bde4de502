// kernel.Sample, with a block for each row. Top-k and top-p find their thresholds by radix selection.
// Weights are integers, so that their sums are exact in any order.
#include "overlap.cuh"

typedef unsigned long long u64;
typedef std::conditional_t<sizeof(A) == 4, unsigned, u64> Key;

MIRRORED constexpr int sampleThreads = 1024;

// The settings, in the order in which they are checked, and then the history.
MIRRORED enum SampleField {
  penaltyField,
  temperatureField,
  topKField,
  topPField,
  minPField,
  historyField,
  sampleFields,
};

MIRRORED struct FloatsArg {
  const void *data;
  i64 type;
  INLINE double valueOr(i64 i, double absent) const { return data ? anyFloat<double>(data, type, i) : absent; }
};

// SampleVerdict is what is wrong with a row. The field is sampleFields if nothing is, and the value has the bits of a float.
MIRRORED struct SampleVerdict {
  i64 field, value;
};

MIRRORED struct SampleArgs {
  i64 rows, classes, historyLength;
  const Stored *logits;
  Indices seeds, topK, history;
  FloatsArg temperature, topP, minP, penalty;
  A *penalised; // rows × classes
  SampleVerdict *verdicts;
  int *ids;
  A *logProbs;
  Fault *fault;
  i64 call;
};

struct Settings {
  double penalty, temperature, topP, minP;
  i64 topK;

  INLINE Settings(const SampleArgs &a, i64 row)
      : penalty(a.penalty.valueOr(row, 0)), temperature(a.temperature.valueOr(row, 1)), topP(a.topP.valueOr(row, 0)),
        minP(a.minP.valueOr(row, 0)), topK(a.topK.data ? a.topK[row] : 0) {}

  INLINE SampleVerdict verdict() const {
    const auto outside = [](double v, double most) { return !(v >= 0 && v <= most); };
    if (outside(penalty, CUDART_MAX_NORMAL_F)) return {penaltyField, __double_as_longlong(penalty)};
    if (outside(temperature, CUDART_MAX_NORMAL_F)) return {temperatureField, __double_as_longlong(temperature)};
    if (topK < 0) return {topKField, topK};
    if (outside(topP, 1)) return {topPField, __double_as_longlong(topP)};
    if (outside(minP, 1)) return {minPField, __double_as_longlong(minP)};
    return {sampleFields};
  }
};

// keyOf orders numbers as their keys are ordered. The two zeros have one key.
INLINE unsigned keyOf(float v) { return v < 0 ? ~__float_as_uint(v) : __float_as_uint(v) | 1u << 31; }
INLINE u64 keyOf(double v) { return v < 0 ? ~__double_as_longlong(v) : __double_as_longlong(v) | 1ull << 63; }

// uniform is kernel.Uniform.
INLINE double uniform(u64 seed) {
  u64 x = (seed + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return double((x ^ x >> 31) >> 11) * 0x1p-53;
}

constexpr int batch = 16; // of logits that a thread loads at once
constexpr int digitBits = 11, bins = 1 << digitBits;

__shared__ A peaks[sampleThreads];
__shared__ i64 masses[sampleThreads];
__shared__ unsigned low[bins], high[bins]; // the halves of a histogram, since the hardware adds only 32 bits to shared memory

// Row is cut into at most a chunk for each thread. A warp reads a chunk, unless its peak rules it out.
struct Row {
  const Stored *given;
  const A *penalised; // or nullptr
  i64 classes, chunkLength;
  int chunks;

  INLINE A operator[](i64 id) const { return penalised ? penalised[id] : A(given[id]); }

  // eachBatch has a warp load a chunk, with −Inf beyond the row. A lane's logits lie 32 apart, from the given id.
  template <class F> INLINE void eachBatch(int chunk, F work) const {
    for (i64 start = chunk * chunkLength; start < min((chunk + 1) * chunkLength, classes); start += 32 * batch) {
      const i64 id = start + threadIdx.x % 32;
      const int left = min(classes - id, i64(32 * batch));
      A logits[batch];
#pragma unroll
      for (int j = 0; j < batch; j++) logits[j] = 32 * j < left ? (*this)[id + 32 * j] : -infinity<A>();
      work(id, logits);
    }
  }

  // survey finds the peaks, and gives the highest, with the sum of exp(logit − peak).
  INLINE A survey(double &total) const {
    A peak = -infinity<A>();
    double sum = 0;
    for (int chunk = threadIdx.x / 32; chunk < chunks; chunk += sampleThreads / 32) {
      A own = -infinity<A>();
      eachBatch(chunk, [&](i64, const A(&logits)[batch]) {
#pragma unroll
        for (int j = 0; j < batch; j++) own = fmax(own, logits[j]);
        const A highest = fmax(peak, own), shift = highest == -infinity<A>() ? 0 : highest;
        A more = 0;
#pragma unroll
        for (int j = 0; j < batch; j++) more += pow2((logits[j] - shift) * A(CUDART_L2E));
        sum = sum * pow2((peak - shift) * A(CUDART_L2E)) + more;
        peak = highest;
      });
      own = warpReduce(own, 32, Max());
      if (threadIdx.x % 32 == 0) peaks[chunk] = own;
    }
    const A highest = blockReduce(peak, -infinity<A>(), Max());
    total = blockReduce(sum * pow2((peak - highest) * A(CUDART_L2E)), 0.0, Add());
    return highest;
  }

  INLINE i64 firstWith(A peak) const {
    const bool has = threadIdx.x < chunks && peaks[threadIdx.x] == peak;
    const i64 start = blockReduce<i64>(has ? threadIdx.x : chunks, chunks, Min()) * chunkLength;
    i64 first = classes;
    for (i64 id = start + threadIdx.x; id < min(start + chunkLength, first); id += sampleThreads)
      if ((*this)[id] == peak) first = id;
    return blockReduce(first, classes, Min());
  }

  // massOfOwnChunk gives each thread the sum of a measure over its chunk. The measure must be 0 below a floor.
  template <class F> INLINE i64 massOfOwnChunk(Key floor, F measure) const {
    masses[threadIdx.x] = 0;
    __syncthreads();
    for (int chunk = threadIdx.x / 32; chunk < chunks; chunk += sampleThreads / 32) {
      if (keyOf(peaks[chunk]) < floor) continue;
      i64 mass = 0;
      eachBatch(chunk, [&](i64 id, const A(&logits)[batch]) {
#pragma unroll
        for (int j = 0; j < batch; j++) mass += measure(id + 32 * j, logits[j]);
      });
      mass = warpReduce(mass, 32, Add());
      if (threadIdx.x % 32 == 0) masses[chunk] = mass;
    }
    __syncthreads();
    return masses[threadIdx.x];
  }

  // passing finds the id at which the running sum of a measure passes a goal, which goalFor makes of the total.
  template <class F, class G> INLINE i64 passing(Key floor, F measure, G goalFor) const {
    __shared__ i64 found, rest;
    i64 total = 0;
    const i64 mass = massOfOwnChunk(floor, measure), before = blockScan(mass, total), goal = min(goalFor(total), total - 1);
    if (before <= goal && goal < before + mass) found = threadIdx.x * chunkLength, rest = goal - before;
    __syncthreads();
    const i64 start = found, end = min(start + chunkLength, classes), within = rest;
    total = 0;
    for (i64 id = start + threadIdx.x; id - threadIdx.x < end; id += sampleThreads) {
      const i64 own = id < end ? measure(id, (*this)[id]) : 0, earlier = blockScan(own, total);
      if (earlier <= within && within < earlier + own) found = id;
    }
    __syncthreads();
    return found;
  }

  // Boundary is the highest key such that the logits which reach it measure some goal or more, with the measures of those above it and at it.
  struct Boundary {
    Key key;
    i64 above, at;
  };

  // select finds it digit by digit, among the keys from a floor on. Those must reach the goal.
  template <class F> INLINE Boundary select(Key floor, F measure, i64 goal) const {
    __shared__ Boundary found;
    Boundary b = {};
    for (int unknown = 8 * sizeof(Key); unknown > 0; unknown -= digitBits) {
      const int shift = max(unknown - digitBits, 0);
      const Key last = b.key | ~Key(0) >> (8 * sizeof(Key) - unknown), first = max(b.key, floor);
      for (int bin = threadIdx.x; bin < bins; bin += sampleThreads) low[bin] = high[bin] = 0;
      __syncthreads();
      for (int chunk = threadIdx.x / 32; chunk < chunks; chunk += sampleThreads / 32) {
        if (keyOf(peaks[chunk]) < first) continue;
        eachBatch(chunk, [&](i64 id, const A(&logits)[batch]) {
#pragma unroll
          for (int j = 0; j < batch; j++) {
            const Key key = keyOf(logits[j]);
            const u64 mass = key >= first && key <= last ? measure(id + 32 * j, logits[j]) : 0;
            if (mass == 0) continue;
            const int bin = (key - b.key) >> shift;
            const unsigned carried = (mass >> 32) + (atomicAdd(low + bin, unsigned(mass)) > ~unsigned(mass));
            if (carried) atomicAdd(high + bin, carried);
          }
        });
      }
      __syncthreads();
      const auto massOf = [&](int bin) { return i64(high[bin]) << 32 | low[bin]; };
      const int upper = bins - 1 - 2 * threadIdx.x; // a thread has two bins, and the first thread the highest
      i64 total = b.above, above = blockScan(massOf(upper) + massOf(upper - 1), total);
      for (int bin = upper; bin > upper - 2; above += massOf(bin--))
        if (above < goal && goal <= above + massOf(bin)) found = {b.key | Key(bin) << shift, above, massOf(bin)};
      __syncthreads();
      b = found;
    }
    return b;
  }

  // floorOfTop is a key that at least k logits reach: so many chunks have a peak of it or more.
  INLINE Key floorOfTop(i64 k) const {
    if (k > chunks) return 0;
    int reaching = 0;
    const A own = peaks[min(int(threadIdx.x), chunks - 1)];
    for (int chunk = 0; chunk < chunks && threadIdx.x < chunks; chunk++) reaching += peaks[chunk] >= own;
    return keyOf(blockReduce(reaching >= k ? own : -infinity<A>(), -infinity<A>(), Max()));
  }
};

// draw returns the id at a share u of the mass that the settings leave.
INLINE i64 draw(const Row &row, const Settings &s, A peak, double u) {
  // A gain of 0 or Inf would make NaN of a logit that is −Inf, or the peak.
  const A gain = fmin(fmax(CUDART_L2E / s.temperature, 1e-37), double(CUDART_MAX_NORMAL_F)), minP = s.minP;
  const A unit = A(1ull << (__clzll(row.classes) - 2)); // the weight of the likeliest, with which no sum overflows
  const auto floorOf = [&](double weight) { return keyOf(A(peak + log2(weight / 2) / gain)); };
  const auto shareOf = [&](A logit) { return pow2((logit - peak) * gain); };
  Key floor = 0;
  i64 lastTie = row.classes;
  const auto weight = [&](i64 id, A logit) -> i64 {
    const Key key = keyOf(logit);
    return key > floor || key == floor && id <= lastTie ? i64(shareOf(logit) * unit) : 0;
  };
  if (s.topK > 0 && s.topK < row.classes)
    floor = row.select(row.floorOfTop(s.topK), [&](i64 id, A) { return id < row.classes; }, s.topK).key;
  if (s.topP > 0 && s.topP < 1) {
    const i64 total = blockReduce(row.massOfOwnChunk(floor, weight), 0ll, Add()), goal = min(max(i64(ceil(s.topP * total)), 1ll), total);
    // All the logits below this weigh less together than top-p drops.
    const Key negligible = floorOf(double(total - goal) / unit / row.classes);
    const auto b = row.select(max(floor, negligible), weight, goal);
    floor = b.key;
    if (b.above + b.at > goal) {
      const auto tied = [&](i64 id, A logit) { return keyOf(logit) == b.key ? weight(id, logit) : 0; };
      lastTie = row.passing(floor, tied, [&](i64) { return goal - b.above - 1; });
    }
  }
  const auto kept = [&](i64 id, A logit) { return shareOf(logit) >= minP ? weight(id, logit) : 0; };
  return row.passing(s.minP > 0 ? max(floor, floorOf(s.minP)) : floor, kept, [&](i64 total) { return i64(u * total); });
}

// historyEnd gives how many ids of a row's history count. It sets the verdict if one of them is out of range.
INLINE i64 historyEnd(const SampleArgs &a, i64 start, SampleVerdict &verdict) {
  i64 end = a.historyLength;
  for (i64 i = threadIdx.x; i < end; i += sampleThreads)
    if (a.history[start + i] < 0 || a.history[start + i] >= a.classes) end = i;
  end = blockReduce(end, a.historyLength, Min());
  if (end < a.historyLength && a.history[start + end] >= 0) verdict = {historyField, a.history[start + end]};
  return end;
}

INLINE void penalise(const SampleArgs &a, const Row &row, A *lowered, double penalty, i64 start, i64 count) {
#pragma unroll 8
  for (i64 id = threadIdx.x; id < a.classes; id += sampleThreads) lowered[id] = A(row.given[id]);
  __syncthreads();
  for (i64 i = threadIdx.x; i < count; i += sampleThreads) {
    const i64 id = a.history[start + i];
    const double logit = A(row.given[id]), most = CUDART_MAX_NORMAL_F;
    if (isfinite(logit)) lowered[id] = logit > 0 ? fmin(logit / penalty, most) : fmax(logit * penalty, -most);
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(sampleThreads) sample(const __grid_constant__ SampleArgs a) {
  admitNext();
  awaitEarlier();
  const i64 at = blockIdx.x, chunkLength = (a.classes + sampleThreads * 32 * batch - 1) / (sampleThreads * 32 * batch) * 32 * batch;
  Row row = {a.logits + at * a.classes, nullptr, a.classes, chunkLength, int((a.classes + chunkLength - 1) / chunkLength)};
  const Settings settings(a, at);
  SampleVerdict verdict = settings.verdict();
  const bool penalises = verdict.field == sampleFields && settings.penalty != 0 && settings.penalty != 1;
  const i64 history = penalises ? historyEnd(a, at * a.historyLength, verdict) : 0;
  double total, ignored;
  const A givenPeak = row.survey(total);
  i64 id = -1;
  if (verdict.field == sampleFields && isfinite(givenPeak) && !isnan(total)) {
    A peak = givenPeak;
    if (history > 0) {
      penalise(a, row, a.penalised + at * a.classes, settings.penalty, at * a.historyLength, history);
      row.penalised = a.penalised + at * a.classes;
      peak = row.survey(ignored);
    }
    id = settings.temperature == 0 ? row.firstWith(peak) : draw(row, settings, peak, uniform(a.seeds[at]));
  }
  if (threadIdx.x > 0) return;
  a.verdicts[at] = verdict;
  a.ids[at] = id;
  a.logProbs[at] = id < 0 ? notANumber<A>() : A(double(A(row.given[id])) - givenPeak - log(total));
}

// reportVerdicts is one block. It reports the first bad row, as row · sampleFields + field.
extern "C" __global__ void reportVerdicts(const __grid_constant__ SampleArgs a) {
  awaitEarlier();
  i64 bad = a.rows;
  for (i64 row = threadIdx.x; row < bad; row += blockDim.x)
    if (a.verdicts[row].field != sampleFields) bad = row;
  bad = blockReduce(bad, a.rows, Min());
  if (bad < a.rows) report(a.fault, a.call, bad * sampleFields + a.verdicts[bad].field, a.verdicts[bad].value);
}
