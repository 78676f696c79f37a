// What all charts share. uPlot does the axes, the series and the zooming.

// Leaves room above the data for the names of the phases.
const HEADROOM = 1.14;

const tickDigits = (number) => String(Number(number.toPrecision(5)));
const labelled = (format) => (_, ticks) => ticks.map((tick) => (tick === 0 ? '0' : format(tick)));
const bytesAxis = {
  incrs: Array.from({ length: 56 }, (_, power) => 2 ** power),
  values: labelled((bytes) => formatBytes(bytes, tickDigits)),
};
const secondsAxis = { values: labelled((seconds) => formatSeconds(seconds, tickDigits)) };

const plots = new Map();
const fontOf = (weight) => `${weight} 11px ${getComputedStyle(document.body).fontFamily}`;
const sizeOf = (id) => ({ width: Math.max(byId(id).clientWidth, 160), height: byId(id).clientHeight || 250 });

/** Draws on a chart in CSS pixels. `x` and `y` give the place of a value. */
class Pen {
  constructor(chart) {
    const { left, top, width, height } = chart.bbox;
    const ratio = devicePixelRatio;
    this.context = chart.ctx;
    [this.left, this.top, this.right, this.bottom] = [left, top, left + width, top + height].map((at) => at / ratio);
    this.x = (value) => this.left + chart.valToPos(value, 'x');
    this.y = (value) => this.top + chart.valToPos(value, 'y');
  }

  use(draw) {
    const { context } = this;
    context.save();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.beginPath();
    context.rect(this.left, this.top, this.right - this.left, this.bottom - this.top);
    context.clip();
    draw?.(this);
    context.restore();
  }

  fill(path, colour, alpha = 1) {
    Object.assign(this.context, { fillStyle: styleOf(colour), globalAlpha: alpha }).fill(path);
    this.context.globalAlpha = 1;
  }

  label(text, x, y, colour, textAlign = 'left') {
    const look = { font: fontOf(500), textAlign, textBaseline: 'alphabetic', lineJoin: 'round', lineWidth: 3 };
    Object.assign(this.context, look, { strokeStyle: styleOf('card'), fillStyle: styleOf(colour) });
    this.context.setLineDash([]);
    this.context.strokeText(text, x, y);
    this.context.fillText(text, x, y);
  }

  dashes(from, to, colour) {
    Object.assign(this.context, { strokeStyle: styleOf(colour), lineWidth: colour === 'faint' ? 0.5 : 1.5 });
    this.context.setLineDash([5, 4]);
    this.context.stroke(new Path2D(`M ${from} L ${to}`));
  }

  /** A named line across the chart, at a value of y. */
  level(value, text, colour, align = 'left') {
    const y = this.y(value);
    this.dashes([this.left, y], [this.right, y], colour);
    this.label(text, align === 'left' ? this.left + 5 : this.right - 5, y - 6, colour, align);
  }

  /** A named line up the chart, at a value of x. */
  post(value, text) {
    const x = this.x(value);
    const onLeft = x > (this.left + this.right) / 2;
    this.dashes([x, this.top], [x, this.bottom], 'budget');
    this.label(text, x + (onLeft ? -5 : 5), this.top + 11, 'budget', onLeft ? 'right' : 'left');
  }
}

/**
 * Draws a chart in the element `id`, in place of any before it. The axes `x` and `y` each have a
 * `range`. `below` and `above` get a pen, to draw under and over the `lines`, whose values are in
 * `columns` after those of x. `describe(x, y)` fills the tooltip.
 */
function plot(id, { x, y, columns = [x.range, [null, null]], lines = [{}], below, above, describe }) {
  plots.get(id)?.destroy();
  const line = { stroke: styleOf('line'), width: 1 };
  const axis = { stroke: styleOf('faint'), font: fontOf(400), ticks: { show: false } };
  const goHome = () => chart.setScale('x', { min: x.range[0], max: x.range[1] });
  const chart = new uPlot({
    ...sizeOf(id),
    legend: { show: false },
    padding: [8, 22, 0, 0],
    cursor: { x: false, y: false, points: { show: false }, bind: { dblclick: () => goHome } },
    scales: { x: { time: false, min: x.range[0], max: x.range[1] }, y: { range: y.range } },
    axes: [
      { ...axis, size: 26, space: 70, grid: { show: false }, ...x },
      { ...axis, size: 66, space: 36, grid: line, ...y },
    ],
    series: [{}, ...lines.map(({ colour = 'ink', point = 0 }) => ({
      stroke: styleOf(colour),
      width: 2,
      spanGaps: true,
      points: { show: point > 0, size: point, fill: styleOf(colour) },
    }))],
    hooks: {
      drawAxes: [(self) => new Pen(self).use((pen) => below?.(pen, [self.scales.x.min, self.scales.x.max]))],
      draw: [(self) => new Pen(self).use(above)],
    },
  }, columns, byId(id));
  plots.set(id, chart);
  addTooltip(byId(id), ({ clientX, clientY }) => {
    const { left, top } = chart.over.getBoundingClientRect();
    return describe(chart.posToVal(clientX - left, 'x'), chart.posToVal(clientY - top, 'y'));
  });
}
