// The charts of a profile.

// More steps than a chart has pixels would only take time.
const MOST_STEPS = 800;

function drawPhases(pen, phases) {
  const room = 7;  // Pixels that a letter takes, at most.
  for (const { name, start, end } of phases) {
    const left = Math.max(pen.x(start), pen.left);
    const right = Math.min(pen.x(end), pen.right);
    if (right - left < room) continue;
    if (left > pen.left) pen.dashes([left, pen.top], [left, pen.bottom], 'faint');
    if (right - left > room * name.length) pen.label(name, left + 5, pen.top + 11, 'faint');
  }
}

/** For each stretch of the window, its first moment and its op with the most memory. */
function sampleCourse(course, [from, to]) {
  const { moments, totals } = course;
  const samples = [];
  let stretch = -1;
  for (let op = lastAtMost(moments, from); op < totals.length && moments[op] <= to; ++op) {
    const here = Math.floor((MOST_STEPS * Math.max(0, moments[op] - from)) / (to - from));
    if (here !== stretch) samples.push({ at: moments[op], op });
    else if (totals[op] > totals[samples.at(-1).op]) samples.at(-1).op = op;
    stretch = here;
  }
  return samples;
}

function describeOp(op) {
  return [
    element('b', op.name),
    element('p.hint', [op.phase, op.path, op.source].filter(Boolean).join(' \u00b7 ')),
  ];
}

function plotMemory(id, report, course, { seconds, bytes }) {
  const { kinds, plan } = report.memory;
  const end = course.moments.at(-1);
  let samples = [];
  // From the top of the stack down, each kind over the foot of the one before.
  const drawKinds = (pen, window) => {
    samples = sampleCourse(course, window);
    const tops = samples.map(({ op }) => course.totals[op]);
    for (const kind of kinds) {
      const path = new Path2D();
      samples.forEach(({ at, op }, i) => {
        const [left, right] = [pen.x(at), pen.x(samples[i + 1]?.at ?? end)];
        path.rect(left, pen.y(tops[i]), right - left, pen.bottom - pen.y(tops[i]));
        tops[i] -= course.bytes[kind.index][op];
      });
      pen.fill(path, kind.name);
    }
  };
  plot(id, {
    x: { ...secondsAxis, range: [0, seconds] },
    y: { ...bytesAxis, range: [0, bytes * HEADROOM] },
    below: drawKinds,
    above: (pen) => {
      drawPhases(pen, course.phases);
      if (report.capacity > 0) pen.level(report.capacity, `device ${formatBytes(report.capacity)}`, 'ink', 'right');
      pen.level(plan.budget, `budget ${formatBytes(plan.budget)}`, 'budget');
    },
    describe: (at) => {
      if (at < 0 || at > end || samples.length === 0) return null;
      const { op } = samples[lastAtMost(samples.map((sample) => sample.at), at)];
      const present = kinds.filter((kind) => course.bytes[kind.index][op] > 0);
      return [
        ...describeOp(report.ops[op]),
        ...present.map((kind) => line(keyed(kind.name), formatBytes(course.bytes[kind.index][op]))),
        line(element('b', 'total'), element('b', formatBytes(course.totals[op]))),
      ];
    },
  });
}

function plotLifetimes(report) {
  const { lifetimes, after } = report.memory;
  const floors = [0];
  for (const value of lifetimes) floors.push(floors.at(-1) + value.bytes);
  const seconds = after.moments.at(-1) || 1;
  const times = ([begin, end]) => [after.moments[begin], after.moments[end]];
  const life = (value) => [value.stays[0][0], value.stays.at(-1)[1]];

  const drawBands = (pen) => {
    // One path for each colour, so that bands thinner than a pixel add up without seams.
    const paths = new Map(METHODS.map((method) => [method, { pale: new Path2D(), solid: new Path2D() }]));
    lifetimes.forEach((value, i) => {
      const top = pen.y(floors[i + 1]);
      const height = pen.y(floors[i]) - top;
      const add = (path, span) => {
        const left = pen.x(after.moments[span[0]]);
        const right = pen.x(after.moments[span[1]]);
        path.rect(left, top, Math.max(right - left, 1), height > 4 ? height - 1 : height);
      };
      const { pale, solid } = paths.get(value.method);
      add(pale, life(value));
      for (const stay of value.stays) add(solid, stay);
    });
    for (const [method, { pale, solid }] of paths) {
      pen.fill(pale, method, 0.28);
      pen.fill(solid, method);
    }
    drawPhases(pen, after.phases);
  };
  plot('lifetimes', {
    x: { ...secondsAxis, range: [0, seconds] },
    y: { ...bytesAxis, grid: { show: false }, range: [0, (floors.at(-1) || 1024) * HEADROOM] },
    below: drawBands,
    describe: (at, bytes) => {
      const value = bytes >= 0 && lifetimes[lastAtMost(floors, bytes)];
      if (!value) return null;
      const [born, freed] = times(life(value));
      if (at < born || at > freed) return null;
      return [
        ...(value.producer < 0 ? [element('b', 'an input')] : describeOp(report.ops[value.producer])),
        line(value.type, formatBytes(value.bytes)),
        line(keyed(value.method), `idle for ${formatSeconds(value.idleNs / 1e9)}`),
      ];
    },
  });
}

function plotCurve(report) {
  const { curve, plan, peak } = report.memory;
  const peaks = curve.map((point) => point.peak);
  const fastest = Math.min(plan.unplannedSeconds, curve.at(-1).seconds);
  const margin = Math.max(curve[0].seconds - fastest, fastest / 20, 1e-9) / 8;
  plot('curve', {
    x: { ...bytesAxis, range: [0, peak.bytes * 1.04] },
    y: { ...secondsAxis, range: [Math.max(0, fastest - margin), curve[0].seconds + 2 * margin] },
    columns: [peaks, curve.map((point) => point.seconds)],
    lines: [{ colour: 'accent', point: 6 }],
    below: (pen) => {
      const lowest = pen.x(peaks[0]);
      pen.fill(new Path2D(`M 0 0 H ${lowest} V ${pen.bottom} H 0`), 'page');
      if (lowest - pen.left > 80) pen.label('out of reach', pen.left + 5, pen.bottom - 8, 'faint');
      pen.post(plan.budget, `budget ${formatBytes(plan.budget)}`);
    },
    describe: (bytes) => {
      const distance = (point) => Math.abs(point.peak - bytes);
      const point = curve.reduce((best, next) => (distance(next) < distance(best) ? next : best));
      return [
        line('peak', `${formatBytes(point.peak)} (${formatShare(point.peak, peak.bytes)})`),
        line('step', `${formatSeconds(point.seconds)} (${formatChange(plan.unplannedSeconds, point.seconds)})`),
      ];
    },
  });
}

function plotAll(report) {
  const { before, after, plan } = report.memory;
  const scale = {
    seconds: Math.max(before.moments.at(-1), after.moments.at(-1)) || 1,
    bytes: Math.max(highest(before.totals), highest(after.totals)),
  };
  const near = [plan.budget, report.capacity].filter((bytes) => bytes < 2 * scale.bytes);
  scale.bytes = Math.max(scale.bytes, ...near);
  plotMemory('before', report, before, scale);
  plotMemory('after', report, after, scale);
  plotLifetimes(report);
  plotCurve(report);
}
