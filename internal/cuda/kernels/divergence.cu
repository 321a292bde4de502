// The KL divergence of two softmaxes, and either gradient, from one read of both.
#include "line_loop.cuh"

MIRRORED struct DivergenceArgs {
  Partition partition;
  double scale, factor;
  i64 ofTeacher, upstreamStep;
  const Stored *student, *teacher;
  const Compute<Stored> *upstream;
  Compute<Stored> *loss;
  Stored *grad;
};

struct Divergence : LineOp<Stored, 2, true> {
  static constexpr bool shifts = true;
  // gap sums the teacher's terms times the difference between the shifted logits.
  struct State {
    Online<A> q, p;
    A gap = 0;

    INLINE void raise(A studentTop, A teacherTop, A rate) {
      const A before = p.sum, studentShift = q.shift(), teacherShift = p.shift();
      q.raise(studentTop, rate), p.raise(teacherTop, rate);
      gap = p.sum == 0 ? 0 : gap * (p.sum / before) + p.sum * ((teacherShift - p.shift()) - (studentShift - q.shift()));
    }
  } state;
  const DivergenceArgs &a;
  A rate, meanGap, studentNorm, teacherNorm;

  INLINE explicit Divergence(const DivergenceArgs &a) : a(a), rate(rateOf<A>(a.scale)) { in[0] = a.student, in[1] = a.teacher, out = a.grad; }
  INLINE A pad(int) const { return -infinity<A>(); }

  template <class B> INLINE void gather(B &batch) {
    A studentTop = state.q.max, teacherTop = state.p.max, qSum = 0, pSum = 0, gap = 0;
#pragma unroll
    for (int i = 0; i < B::size; i++) studentTop = fmax(studentTop, batch.at[0][i]), teacherTop = fmax(teacherTop, batch.at[1][i]);
    if (studentTop > state.q.max || teacherTop > state.p.max) state.raise(studentTop, teacherTop, rate);
    const A studentShift = state.q.shift(), teacherShift = state.p.shift();
#pragma unroll
    for (int i = 0; i < B::size; i++) {
      const A x = batch.at[0][i] - studentShift, t = batch.at[1][i] - teacherShift, term = pow2(t * rate);
      qSum += pow2(x * rate), pSum += term;
      if (term != 0) gap += term * (t - x);
    }
    state.q.sum += qSum, state.p.sum += pSum, state.gap += gap;
  }

  INLINE void merge(State other) {
    state.raise(other.q.max, other.p.max, rate), other.raise(state.q.max, state.p.max, rate);
    state.q.sum += other.q.sum, state.p.sum += other.p.sum, state.gap += other.gap;
  }

  INLINE void restart(const Place &) { state.q.sum = state.p.sum = state.gap = 0; }

  template <class Layout> INLINE void reduce(const Layout &place) {
    const A studentTop = place.reduce(state.q.max, -infinity<A>(), Max()), teacherTop = place.reduce(state.p.max, -infinity<A>(), Max());
    state.raise(studentTop, teacherTop, rate);
    state.q.sum = place.reduce(state.q.sum, A(0), Add()), state.p.sum = place.reduce(state.p.sum, A(0), Add());
    state.gap = place.reduce(state.gap, A(0), Add());
  }

  INLINE void finish(const Place &place) {
    const A qSum = state.q.total(), pSum = state.p.total(), scale = a.scale;
    meanGap = state.gap / pSum + 0 * qSum; // which passes on NaN
    if (a.loss && place.leads()) a.loss[place.line] = scale * meanGap + log(qSum / pSum);
    const A factor = A(a.scale * a.factor) * (a.upstream ? a.upstream[place.line * a.upstreamStep] : 1);
    studentNorm = factor / qSum, teacherNorm = factor / pSum * (a.ofTeacher ? scale : 1);
  }

  INLINE A emit(A x, A t, int) const {
    x -= state.q.max, t -= state.p.max;
    const A term = pow2(t * rate);
    if (a.ofTeacher) return (term == 0 ? 0 : term * (t - x - meanGap)) * teacherNorm;
    return pow2(x * rate) * studentNorm - term * teacherNorm;
  }
};

LINE_LOOP_KERNEL(divergenceRows, Rows, DivergenceArgs, Divergence)
