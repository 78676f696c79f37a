// The charts. dygraphs does the axes, the series and the zooming.

// More steps than a chart has pixels would only take time.
const MOST_STEPS = 800;
// Leaves room above the data for the names of the phases.
const HEADROOM = 1.14;

const tickDigits = (number) => String(Number(number.toPrecision(5)));
const bytesAxis = {
  labelsKMG2: true,
  axisLabelWidth: 62,
  axisLabelFormatter: (bytes) => (bytes === 0 ? '0' : formatBytes(bytes, tickDigits)),
};
const secondsAxis = {
  axisLabelWidth: 62,
  axisLabelFormatter: (seconds) => (seconds === 0 ? '0' : formatSeconds(seconds, tickDigits)),
};

const plots = new Map();

/** Draws a chart in the element `id`, in place of any before it. A double click restores `home()`. */
function plot(id, { x, y, home, describe, ...options }) {
  plots.get(id)?.destroy();
  const { mousedown, willDestroyContextMyself } = Dygraph.defaultInteractionModel;
  const { file, ...view } = home();
  const graph = new Dygraph(byId(id), file, {
    legend: 'never',
    highlightCircleSize: 0,
    axisLabelFontSize: 11,
    axisLineColor: styleOf('line'),
    gridLineColor: styleOf('line'),
    gridLineWidth: 1,
    rightGap: 12,
    axes: { x: { ...x, drawGrid: false, pixelsPerLabel: 70 }, y: { ...y, pixelsPerLabel: 36 } },
    interactionModel: { mousedown, willDestroyContextMyself, dblclick: () => graph.updateOptions(home()) },
    ...view,
    ...options,
  });
  plots.set(id, graph);
  addTooltip(byId(id), (event) => describe(...graph.toDataCoords(...graph.eventToDomCoords(event))));
  return graph;
}

function label(context, text, x, y, colour, align = 'left') {
  context.save();
  context.font = `500 11px ${getComputedStyle(document.body).fontFamily}`;
  context.textAlign = align;
  context.lineJoin = 'round';
  context.lineWidth = 3;
  context.strokeStyle = styleOf('card');
  context.strokeText(text, x, y);
  context.fillStyle = styleOf(colour);
  context.fillText(text, x, y);
  context.restore();
}

function dashedLine(context, [x0, y0], [x1, y1], colour) {
  context.save();
  context.strokeStyle = styleOf(colour);
  context.lineWidth = colour === 'budget' ? 1.5 : 0.5;
  context.setLineDash([5, 4]);
  context.beginPath();
  context.moveTo(x0, y0);
  context.lineTo(x1, y1);
  context.stroke();
  context.restore();
}

function drawPhases(context, area, graph, phases) {
  const room = 7;  // Pixels that a letter takes, at most.
  for (const { name, start, end } of phases) {
    const left = Math.max(graph.toDomXCoord(start), area.x);
    const right = Math.min(graph.toDomXCoord(end), area.x + area.w);
    if (right - left < room) continue;
    if (left > area.x) dashedLine(context, [left, area.y], [left, area.y + area.h], 'faint');
    if (right - left > room * name.length) label(context, name, left + 5, area.y + 11, 'faint');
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
  const rows = (window) => {
    samples = sampleCourse(course, window);
    const row = (at, op) => [at, ...kinds.map((kind) => course.bytes[kind.index][op])];
    return [...samples.map(({ at, op }) => row(at, op)), row(end, samples.at(-1)?.op ?? 0)];
  };
  // Plotters run in order, so this one draws over the filled series.
  const marks = ({ drawingContext: context, plotArea: area, dygraph }) => {
    drawPhases(context, area, dygraph, course.phases);
    const y = dygraph.toDomYCoord(plan.budget);
    dashedLine(context, [area.x, y], [area.x + area.w, y], 'budget');
    label(context, `budget ${formatBytes(plan.budget)}`, area.x + 5, y - 6, 'budget');
  };
  const graph = plot(id, {
    x: secondsAxis,
    y: bytesAxis,
    home: () => ({ file: rows([0, seconds]), dateWindow: [0, seconds], valueRange: [0, bytes * HEADROOM] }),
    labels: ['time', ...kinds.map((kind) => kind.name)],
    colors: kinds.map((kind) => styleOf(kind.name)),
    stackedGraph: true,
    stepPlot: true,
    fillAlpha: 1,
    plotter: [Dygraph.Plotters.fillPlotter, (event) => event.seriesIndex === 0 && marks(event)],
    zoomCallback: (from, to) => graph.updateOptions({ file: rows([from, to]) }),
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

  const drawBands = (context, area, graph) => {
    // One path for each colour, so that bands thinner than a pixel add up without seams.
    const paths = new Map(METHODS.map((method) => [method, { pale: new Path2D(), solid: new Path2D() }]));
    lifetimes.forEach((value, i) => {
      const top = graph.toDomYCoord(floors[i + 1]);
      const height = graph.toDomYCoord(floors[i]) - top;
      const add = (path, span) => {
        const left = graph.toDomXCoord(after.moments[span[0]]);
        const right = graph.toDomXCoord(after.moments[span[1]]);
        path.rect(left, top, Math.max(right - left, 1), height > 4 ? height - 1 : height);
      };
      const { pale, solid } = paths.get(value.method);
      add(pale, life(value));
      for (const stay of value.stays) add(solid, stay);
    });
    context.save();
    for (const [method, { pale, solid }] of paths) {
      context.fillStyle = styleOf(method);
      context.globalAlpha = 0.28;
      context.fill(pale);
      context.globalAlpha = 1;
      context.fill(solid);
    }
    context.restore();
    drawPhases(context, area, graph, after.phases);
  };
  plot('lifetimes', {
    x: secondsAxis,
    y: { ...bytesAxis, drawGrid: false },
    home: () => ({
      file: [[0, 0], [seconds, 0]],
      dateWindow: [0, seconds],
      valueRange: [0, (floors.at(-1) || 1024) * HEADROOM],
    }),
    labels: ['time', 'none'],
    strokeWidth: 0,
    underlayCallback: drawBands,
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
    x: bytesAxis,
    y: secondsAxis,
    home: () => ({
      file: curve.map((point) => [point.peak, point.seconds]),
      dateWindow: [0, peak.bytes * 1.04],
      valueRange: [Math.max(0, fastest - margin), curve[0].seconds + 2 * margin],
    }),
    labels: ['peak', 'time'],
    colors: [styleOf('accent')],
    strokeWidth: 2,
    drawPoints: true,
    pointSize: 3,
    highlightCircleSize: 5,
    underlayCallback: (context, area, graph) => {
      const lowest = graph.toDomXCoord(peaks[0]);
      context.fillStyle = styleOf('page');
      context.fillRect(area.x, area.y, lowest - area.x, area.h);
      if (lowest - area.x > 80) label(context, 'out of reach', area.x + 5, area.y + area.h - 8, 'faint');
      const x = graph.toDomXCoord(plan.budget);
      dashedLine(context, [x, area.y], [x, area.y + area.h], 'budget');
      const onLeft = x > area.x + area.w * 0.75;
      label(context, `budget ${formatBytes(plan.budget)}`, x + (onLeft ? -5 : 5), area.y + 11, 'budget', onLeft ? 'right' : 'left');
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
  if (plan.budget < 2 * scale.bytes) scale.bytes = Math.max(scale.bytes, plan.budget);
  plotMemory('before', report, before, scale);
  plotMemory('after', report, after, scale);
  plotLifetimes(report);
  plotCurve(report);
}
